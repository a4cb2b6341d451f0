"""The MLflow mirror of the ledger. No other package imports MLflow."""
