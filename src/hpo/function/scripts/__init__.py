"""`hpo init script.py`: reads how a script launches its search, without running it."""
