"""A plain PyTorch loop as a Ray Tune function: a small MLP on scikit-learn's 8×8 digits.

It saves a checkpoint with every report and resumes from `tune.get_checkpoint()`, so hpo can pause it, promote it and
continue it after a kill. Nothing here is particular to hpo.
"""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from ray import tune
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


def load_data(device):
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split(pixels.astype("float32") / 16, labels, test_size=0.3, stratify=labels, random_state=0)
    return [torch.tensor(part, device=device) for part in parts]


def train_model(config):
    device = "cuda" if torch.cuda.is_available() else "cpu"  # Each trial sees only its own GPU.
    x_train, x_val, y_train, y_val = load_data(device)
    hidden = config["hidden"]
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Dropout(config["dropout"]), nn.Linear(hidden, 10))
    model.to(device)
    if config["optimizer"] == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=config["momentum"])
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])

    first_epoch = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_epoch = saved["epoch"] + 1

    for epoch in range(first_epoch, config["epochs"]):
        model.train()
        for batch in torch.randperm(len(x_train)).split(32):
            loss = F.cross_entropy(model(x_train[batch]), y_train[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            logits = model(x_val)
        metrics = {
            "val_loss": F.cross_entropy(logits, y_val).item(),
            "val_accuracy": (logits.argmax(dim=1) == y_val).float().mean().item(),
        }
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, Path(folder, "state.pt"))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
