"""An Optuna objective: a small scikit-learn network on the digits that come with it.

Run it with `python`, or as a sweep with `hpo run examples/optuna_objective.py`.
"""

import optuna
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

images, labels = load_digits(return_X_y=True)
train_images, val_images, train_labels, val_labels = train_test_split(images / 16, labels, random_state=0)


def objective(trial):
    layers = trial.suggest_int("layers", 1, 3)
    widths = [trial.suggest_int(f"width_{layer}", 16, 128, log=True) for layer in range(layers)]
    network = MLPClassifier(widths, learning_rate_init=trial.suggest_float("lr", 1e-4, 1e-1, log=True))
    for epoch in range(20):
        network.partial_fit(train_images, train_labels, classes=range(10))
        accuracy = network.score(val_images, val_labels)
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    trial.set_user_attr("weights", sum(matrix.size for matrix in network.coefs_))
    return accuracy


if __name__ == "__main__":
    study = optuna.create_study(direction="maximize")
    study.optimize(objective, n_trials=30)
    print(study.best_params)
