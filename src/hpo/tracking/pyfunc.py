"""What `mlflow.pyfunc.load_model` calls. Logged models name this module, so it must stay where it is."""

from typing import Any

import pandas

import hpo


class _Model:
    def __init__(self, classifier: Any) -> None:
        self._classifier = classifier

    def predict(self, model_input: pandas.DataFrame, params: Any = None) -> pandas.DataFrame:
        """Takes the content of image files, in a column named `image`."""
        predictions = self._classifier.predict(bytes(content) for content in model_input["image"])
        columns = ["label", "probability", *(["labels"] if self._classifier.thresholds else []), "unfamiliar"]
        table = pandas.DataFrame(map(vars, predictions), index=model_input.index, columns=columns)
        return table.assign(labels=table["labels"].map("|".join)) if "labels" in table else table


def _load_pyfunc(path: str) -> _Model:
    return _Model(hpo.load_model(path))
