# A small Vision Transformer on the bundled Fashion-MNIST sample. Needs no GPU and no network.
#   python -m hpo run search_spaces/vit.yaml
data:
  dataset: fashion_mnist_sample
budget:
  trials: 18
parameters:
  model: vit
  epochs: 9
  optimizer: muon
  dim: {values: [48, 64, 96], start: 64}
  depth: {min: 2, max: 5, start: 3}
  heads: {values: [2, 4], start: 4}
  patch_size: {values: [4, 7], start: 7}
  mlp_ratio: {min: 1, max: 3, q: 0.5, start: 2}
  dropout: {min: 0, max: 0.2, start: 0.05}
  conv_stem: {values: [false, true], start: true}
  lr: {min: 2e-3, max: 2e-2, log: true, start: 8e-3}
constraints:
  - flops <= 8e6
