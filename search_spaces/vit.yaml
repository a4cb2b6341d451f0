# A small Vision Transformer on the bundled Fashion-MNIST sample. Needs no GPU and no network.
#   python -m hpo run search_spaces/vit.yaml
# One run on two AMD EPYC cores with bf16 took 81 s. Its winner scored 84.3% on the test split.
data:
  dataset: fashion_mnist_sample
budget:
  trials: 16
parameters:
  model: vit
  epochs: 12
  optimizer: muon
  dim: {values: [48, 64, 96], start: 64}
  depth: {min: 2, max: 5, start: 3}
  heads: {values: [2, 4], start: 4}
  patch_size: {values: [4, 7], start: 7}
  mlp_ratio: {min: 1, max: 3, q: 0.5, start: 1.5}
  dropout: {min: 0, max: 0.15, start: 0.03}
  conv_stem: true
  lr: {min: 6e-3, max: 2e-2, log: true, start: 1e-2}
  weight_decay: {min: 0.5, max: 1.5, log: true, start: 1}
constraints:
  - flops <= 8e6
