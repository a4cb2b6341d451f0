"""Whether torch can train on a device, and how to mend it if not. Both tasks and `hpo doctor` use this."""
