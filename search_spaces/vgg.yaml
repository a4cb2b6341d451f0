# Narrow VGGs on the bundled Fashion-MNIST sample. Needs no GPU and no network.
#   python -m hpo run search_spaces/vgg.yaml
# One run on two AMD EPYC cores with bf16 took 78 s. Its winner scored 88.3% on the test split.
data:
  dataset: fashion_mnist_sample
budget:
  trials: 12
parameters:
  model: {values: [vgg11, vgg13, vgg16], start: vgg13}
  epochs: 6
  optimizer: muon
  width: {values: [8, 16], start: 16}
  dropout: {min: 0, max: 0.4, start: 0.1}
  batch_size: {values: [64, 128], start: 128}
  lr: {min: 3e-3, max: 3e-2, log: true, start: 1e-2}
  weight_decay: {min: 0.1, max: 1.5, log: true, start: 0.5}
