# The sweep beside this file was run by hpo 0.4.0, and `model` is its export. Neither may be made anew.
data: {dataset: fashion_mnist_sample, image_size: 8}
budget: {trials: 6}
search: {sampler: grid, early_stopping: asha}
parameters:
  model: [vit, resnet, vgg]
  optimizer: [muon, rmsprop]
  epochs: 3
  batch_size: 256
  lr: 0.01
  precision: fp32
  dim: 8
  depth: 1
  heads: 2
  patch_size: 4
  mlp_ratio: 1
  width: 4
  layers:
    cases:
      - {when: model == "resnet", value: [1]}
      - {when: model == "vgg", value: [64, M, 64]}
