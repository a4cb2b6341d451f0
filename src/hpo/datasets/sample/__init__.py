"""A sample of Fashion-MNIST; see README.md in this folder."""
