"""A sweep as its users read it: the leaderboard, an Optuna study, and the report."""
