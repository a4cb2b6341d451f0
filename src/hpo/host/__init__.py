"""This machine and this process: cores, memory and environment."""
