"""What to train next, decided from history and the budget left: no Ray, no model, no clock."""
