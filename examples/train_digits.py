"""An ordinary training script, which knows nothing of hpo: options from argparse, and a line for each epoch."""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()

images, labels = load_digits(return_X_y=True)
train_images, val_images, train_labels, val_labels = train_test_split(images / 16, labels, random_state=0)
network = MLPClassifier([options.width], learning_rate_init=options.lr, random_state=0)
for epoch in range(1, options.epochs + 1):
    network.partial_fit(train_images, train_labels, classes=range(10))
    print(f"epoch {epoch}: train_loss={network.loss_:.4f} val_acc={network.score(val_images, val_labels):.4f}")
np.savez("weights.npz", *network.coefs_, *network.intercepts_)
