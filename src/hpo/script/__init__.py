"""`hpo run SCRIPT.py`: runs the script, and records each of its searches as a sweep.

The script's own Optuna or Tune makes every decision, so the result is the one that it gives alone. hpo writes the
trials to a ledger as they happen, with what the library needs in order to go on, and puts that back after a kill.
"""
