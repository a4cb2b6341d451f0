"""The data sets that `data.dataset` can name, and the defaults of the split. This module imports no library."""

SAMPLE = "fashion_mnist_sample"
DATASETS = (SAMPLE, "mnist", "fashion_mnist", "cifar10", "cifar100", "svhn")
HELD_OUT_FRACTION = 0.15
"""The default of `data.val_fraction` and `data.test_fraction`."""
