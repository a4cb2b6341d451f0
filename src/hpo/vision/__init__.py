"""The image classification task: its data, training, inference and starter files."""
