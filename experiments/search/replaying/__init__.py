"""The parts of `replay.py`: recorded curves, simulated workers, and the searches that compete on them."""
