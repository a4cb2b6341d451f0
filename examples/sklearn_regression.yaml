# A scikit-learn regression that returns one dict for each trial. Needs no network.
#   python -m hpo run examples/sklearn_regression.yaml
train: sklearn_regression.py:cross_validate_model
metric: {name: rmse, mode: min}
budget: {trials: 30}
resources: {gpus_per_trial: 0}
parameters:
  learning_rate: {min: 1e-2, max: 0.3, log: true}
  n_estimators: {min: 20, max: 200, log: true, type: int}
  max_depth: {min: 1, max: 5, type: int}
  subsample: {min: 0.4, max: 1}
  loss: [squared_error, absolute_error]
constraints:
  - n_estimators * max_depth <= 500
