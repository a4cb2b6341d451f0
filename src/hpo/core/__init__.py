"""The words that every other package shares. Nothing here imports torch."""
