"""One trial, in a plain process: no Ray, Optuna or MLflow.

`step` is one update, as a function of tensors. A `learner` takes steps, the `planner` says when to validate and when
to stop, and `training_job` is the loop that joins the two.
"""
