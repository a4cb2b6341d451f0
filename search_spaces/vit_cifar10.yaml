# A ViT from scratch on CIFAR-10, for a machine with GPUs. Downloads 170 MB once.
#   python -m hpo run search_spaces/vit_cifar10.yaml
# It stops after 40 trials or 8 hours. Its accuracy has not been measured, nor its ranges tuned, on a GPU.
data:
  dataset: cifar10
budget:
  trials: 40
  time: 8h
parameters:
  model: vit
  epochs: 100
  batch_size: 512
  optimizer: {values: [muon, adamw], start: muon}
  lr:
    cases:
      - {when: optimizer == "muon", min: 1e-3, max: 1e-2, log: true, start: 4e-3}
      - {min: 3e-4, max: 3e-3, log: true}
  weight_decay: {min: 1e-2, max: 0.3, log: true, start: 0.05}
  grad_clip: 1
  dim: {values: [192, 256, 384], start: 256}
  depth: {min: 6, max: 12, start: 7}
  heads: {values: [4, 6, 8], start: 4}
  patch_size: 4
  mlp_ratio: {values: [2, 3, 4], start: 2}
  conv_stem: {values: [false, true], start: true}
  dropout: {min: 0, max: 0.1, start: 0}
  drop_path: {min: 0, max: 0.2, start: 0.1}
  augmentation: {values: [crop_flip, strong], start: strong}
  mixup: {values: [0, 0.8], start: 0.8}
  cutmix: {values: [0, 1], start: 1}
constraints:
  - num_parameters <= 1.5e7
