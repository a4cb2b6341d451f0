"""Replacements for torch's own operations that train faster on a CPU."""
