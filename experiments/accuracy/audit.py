"""How many flipped labels `hpo audit` finds, against cleanlab on the same features.

    python -m experiments.accuracy.audit FOLDER... [--time 3m]

It flips 5% of the labels to another class at random, and counts the flipped images among as many suspects. cleanlab,
which must be installed, gets 5-fold probabilities of logistic regression, and the best of several settings.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

from hpo.sweep.plan import read_sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.vision.audit.features import backbone_features
from hpo.vision.audit.suspects import find_suspects
from hpo.vision.images import load_images
from hpo.workflows.starter import sweep_file_for

FLIPPED_FRACTION, SEEDS = 0.05, (0, 1, 2)


def cleanlab_orders(features, labels):
    """The images from worst to best, for each penalty and each of cleanlab's scores."""
    scaled, folds = StandardScaler().fit_transform(features), StratifiedKFold(5, shuffle=True, random_state=0)
    for strength in (0.003, 0.03):
        head = LogisticRegression(C=strength, tol=1e-3)
        probabilities = cross_val_predict(head, scaled, labels, cv=folds, method="predict_proba")
        for method in ("self_confidence", "normalized_margin"):
            yield get_label_quality_scores(labels, probabilities, method=method).argsort()


def measure(folder, time):
    reporter = ProgressReporter()
    with tempfile.TemporaryDirectory() as output:
        document, settings = read_sweep(sweep_file_for(folder, output, [f"budget.time={time}"], reporter)[0], ())
    images = load_images(document, settings, reporter.track, reporter.warn)
    rows, classes = np.arange(len(images.labels)), len(images.classes)
    features, ours, theirs = backbone_features(images, rows, settings, reporter.track, reporter.note), [], []
    for rng in map(np.random.default_rng, SEEDS):
        flipped, labels = rng.choice(rows, round(FLIPPED_FRACTION * len(rows)), replace=False), images.labels.copy()
        labels[flipped] = (labels[flipped] + rng.integers(1, classes, len(flipped))) % classes
        suspects = [
            each.row
            for each in find_suspects(replace(images, labels=labels), rows, features)
            if each.problem == "label"
        ]
        ours.append(np.isin(flipped, suspects[: len(flipped)]).mean())
        orders = cleanlab_orders(features.numpy(), labels)
        theirs.append([np.isin(flipped, order[: len(flipped)]).mean() for order in orders])
    return fmean(ours), np.mean(theirs, axis=0).max()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--time", default="3m", help="chooses the features, as for `hpo audit` (3m)")
    options = parser.parse_args()
    print("| Images | hpo | cleanlab |\n|---|--:|--:|")
    for folder in options.folders:
        print(
            "| {} | {:.1%} | {:.1%} |".format(folder.name, *measure(folder, options.time)),
            flush=True,
        )
