# An Optuna objective, which draws its own parameters and prunes its poor trials. Needs no network.
#   python -m hpo run examples/optuna_objective.yaml
train: optuna_objective.py:objective
metric: {name: accuracy, mode: max}
budget: {trials: 30}
resources: {gpus_per_trial: 0}
