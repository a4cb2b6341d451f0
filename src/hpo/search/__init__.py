"""Decides what to train next, from the trials so far and the time left. Has no Ray, model or clock."""
