# Fine-tunes an ImageNet ResNet-18 on the bundled Fashion-MNIST sample. Needs one 47 MB download.
#   python -m hpo run search_spaces/finetune.yaml
# Costs about 3 minutes of one CPU core (AMD EPYC with bf16): 10 epochs in all, of up to 17 s each.
# Reaches about 86% test accuracy: 85.9% in one run with one trial at a time, with a 95% interval of 84.1% to 87.6%.
# For your own photos, add: --set name=photos --set 'data={path: /path/to/photos, image_size: 128}'
data:
  dataset: fashion_mnist_sample
  image_size: 32
budget:
  trials: 6
parameters:
  model: timm/resnet18.a1_in1k
  pretrained: true
  epochs: 3
  freeze: {values: [0, 0.25, 0.5], start: 0}
  lr: {min: 1e-3, max: 2e-2, log: true, start: 5e-3}
  backbone_lr: {min: 5e-4, max: 5e-3, log: true, start: 2e-3}
  dropout: {min: 0, max: 0.3, start: 0}
