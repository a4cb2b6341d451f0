"""Which images there are, with which labels, in which split. Imports no torch."""
