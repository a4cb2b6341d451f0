"""The functions that Python programs and notebooks call. `hpo` itself offers them."""
