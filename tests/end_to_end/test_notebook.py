"""The example notebook under a real kernel, with Ray and MLflow, and with cells of ours added to it."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from sklearn.datasets import load_digits

import hpo
from hpo.host.environment import environment

INTERRUPTED = """
import os, signal, threading, time
from hpo.storage.ledger import Ledger
from hpo.storage.folder import output_folder

def interrupt():
    while not any(trial.history for trial in Ledger(output_folder() / "digits").trials):
        time.sleep(0.05)
    os.killpg(0, signal.SIGINT)  # As Jupyter's button does.

threading.Thread(target=interrupt, daemon=True).start()
"""
TAKEN_ALONG = """
import numpy as np
from dataclasses import dataclass
from math import sqrt
from hpo.user_code.notebook_code import source_of

SIZES, TABLE, model = {"a": (1, 2)}, np.arange(4.0), object()

@dataclass
class Offset:
    value: int = SIZES["a"][1]

class Scaled(nn.Module):
    def forward(self, x):
        return sqrt(x) + Offset().value

def train(config):
    model = Scaled()
    return [model(x) for x in TABLE[:2]]

def leaky(config):
    return model

exec(source_of(train), module := {"__name__": "json"})
print(module["train"]({}))
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/notebook.ipynb", as_version=4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    named = dict(zip(("data", "build", "run", "evaluate", "export"), cells, strict=True))
    order = {"data": cells[0], "build": cells[1], "interrupted": INTERRUPTED + cells[2], **named}
    order |= {"taken along": TAKEN_ALONG, "refused": "hpo.run({'train': leaky, 'parameters': {}})"}
    notebook.cells = list(map(nbformat.v4.new_code_cell, order.values()))
    folder = tmp_path_factory.mktemp("notebook")
    with environment({"HPO_OUTPUT": str(folder / "runs")}):
        NotebookClient(notebook, timeout=400, allow_errors=True, resources={"metadata": {"path": folder}}).execute()
    return folder, dict(zip(order, (cell.outputs for cell in notebook.cells), strict=True))


def errors(outputs):
    return ["\n".join(each.traceback) for each in outputs if each.output_type == "error"]


def test_an_interrupt_stops_the_cell_cleanly_and_the_next_run_continues(ran):
    _, outputs = ran
    assert errors(outputs["interrupted"]) == [
        "Interrupted. No finished trial or checkpoint is lost. To continue, run this cell again."
    ]
    assert [errors(outputs[name]) for name in ("data", "build", "run", "evaluate", "export")] == [[]] * 5
    assert "Continuing with" in json.dumps(outputs["run"])
    assert [each.output_type for each in outputs["run"]].count("display_data") == 1, "hpo's progress, and not Tune's"
    assert "won with val_accuracy" in outputs["run"][-1].data["text/html"]


def test_the_export_loads_without_the_notebook(ran):
    digits = load_digits()
    predictions = hpo.load_model(ran[0] / "digits-model").predict(digits.images / 16)
    assert (digits.target == [int(each.label) for each in predictions]).mean() > 0.9


def test_a_function_takes_along_what_it_uses_or_says_what_to_move(ran):
    _, outputs = ran
    assert "".join(each.text for each in outputs["taken along"]) == "[2.0, 3.0]\n"
    assert errors(outputs["refused"])[0].startswith("HpoError: leaky uses the notebook's `model`")
