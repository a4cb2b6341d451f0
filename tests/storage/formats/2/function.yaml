# The sweep of this name was stopped halfway by hpo 0.2.0. It may not be made anew.
train: train.py:train
metric: {name: loss, mode: min}
budget: {trials: 3}
parameters:
  epochs: 4
  x: {min: -1, max: 1}
