# Tunes a script that takes its options from argparse and prints its results. Needs no network.
#   python -m hpo run examples/command.yaml
command: python train_digits.py ${args}
metric: {name: val_acc, mode: max}
budget: {trials: 16}
resources: {gpus_per_trial: 0}
parameters:
  lr: {min: 1e-4, max: 1e-1, log: true, start: 3e-3}
  width: [32, 64, 128]
