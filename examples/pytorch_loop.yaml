# A plain PyTorch loop that saves checkpoints, so its trials are paused and promoted. Needs no GPU and no network.
#   python -m hpo run examples/pytorch_loop.yaml
train: pytorch_loop.py:train_model
metric: {name: val_loss, mode: min}
budget: {trials: 24}
parameters:
  epochs: 12
  hidden: {min: 16, max: 256, log: true, type: int}
  dropout: {min: 0, max: 0.5}
  optimizer: [adamw, sgd]
  momentum: {min: 0.5, max: 0.95, when: optimizer == "sgd"}
  lr:
    cases:
      - {when: optimizer == "sgd", min: 1e-2, max: 1, log: true}
      - {min: 1e-4, max: 1e-1, log: true}
