# The sweep of this name was killed in its third epoch, before the ledger had the first two. hpo 0.1.0 wrote it, and it may not be made anew.
data:
  dataset: fashion_mnist_sample
  image_size: 8
parameters:
  model: vit
  epochs: 3
  batch_size: 512
  precision: fp32
  dim:
  - 4
  - 8
  depth: 1
  heads: 2
  patch_size: 4
  mlp_ratio: 1
  lr:
    min: '3e-3'
    max: '3e-2'
    log: true
name: killed
budget:
  trials: 1
search:
  early_stopping: none
