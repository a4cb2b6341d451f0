"""What `mlflow.pyfunc.load_model` calls. Logged models name this module, so it must stay where it is."""

from collections.abc import Mapping
from typing import Any

import pandas

import hpo


class _Model:
    def __init__(self, classifier: Any) -> None:
        self._classifier = classifier

    def predict(self, model_input: pandas.DataFrame, params: Mapping[str, Any] | None = None) -> pandas.DataFrame:
        """Takes the content of image files, in a column named `image`.

        The parameter `top` adds that many of the most probable classes. If an image cannot be read, its row has only
        an `error`.
        """
        contents = [bytes(content) for content in model_input["image"]]
        rows = self._classifier.records(contents, top=max(0, (params or {}).get("top") or 0))
        for row in (row for row in rows if "labels" in row):
            row["labels"] = "|".join(row["labels"])
        table = pandas.DataFrame(rows, index=model_input.index)
        if "error" not in table:
            return table
        table = table.reindex(columns=list(dict.fromkeys(["label", "probability", *table.columns])))
        return table.astype(object).where(table.notna(), None)  # JSON has no NaN.


def _load_pyfunc(path: str) -> _Model:
    return _Model(hpo.load_model(path))
