"""One trial, in a plain process: no Ray, Optuna or MLflow."""
