import subprocess
import sys

import pytest

from hpo.core.errors import InputError
from hpo.function.source import FunctionSource
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.sweeps import Notes, script_sweep

PLAIN = "def train(config):\n    return {'loss': 1}\n"


def source_of(folder, text, name="train", **others):
    for file, content in {"train": text, **others}.items():
        (path := folder / f"{file.replace('__', '/')}.py").parent.mkdir(exist_ok=True)
        path.write_text(content)
    return FunctionSource.read(f"train.py:{name}", folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import nothing_like_it\n", "ModuleNotFoundError.*nothing_like_it.*Install it"),
        ("def trian(config): pass\n", "no function 'train'. Did you mean 'trian'"),
        ("def train(config)\n", r"SyntaxError.*train.py, line 1"),
        ("def train(config, data): pass\n", "missing a required argument: 'data'.*tune.with_parameters"),
        ("class train: pass\n", "is a class"),
        (PLAIN + "import ray\nray.init()\n", "it starts Ray.*__main__"),
        (
            PLAIN + "import hpo\nhpo.run({'train': train, 'metric': {'name': 'x', 'mode': 'min'}, 'parameters': {}})",
            "calls hpo.run.*__main__",
        ),
        (PLAIN + "import optuna\noptuna.create_study().optimize(train)\n", "it runs a study of its own.*__main__"),
        ("import os\nos._exit(3)\n", "ended its process with code 3"),
    ],
)
def test_a_function_that_cannot_be_used_is_one_error(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        source_of(tmp_path, text).check()


def test_tunes_wrappers_are_accepted_and_its_resources_get_a_warning(tmp_path):
    text = "from ray import tune\nprint('hello')\ndef inner(config, data): pass\n"
    text += "train = tune.with_resources(tune.with_parameters(inner, data=[1]), {'gpu': 1})\n"
    (warning,) = source_of(tmp_path, text).check().warnings
    assert "Set `resources` in the sweep file" in warning


def test_the_digest_follows_the_code_and_its_imports_but_not_comments(tmp_path):
    def digest(text, helper):
        return source_of(tmp_path, f"import helper\n{text}", helper=helper).code.digest

    assert digest(PLAIN, "x = 1") == digest(f"# Why.\n\n{PLAIN}".replace("'", '"'), "x=1") != digest(PLAIN, "x = 2")


def test_a_machine_without_the_files_imports_the_copies(tmp_path):
    (home := tmp_path / "home").mkdir()
    text = "import pickle\nclass Net: pass\ndef train(config):\n    from parts.blocks import X\n"
    text += "    return X, type(pickle.loads(pickle.dumps(Net()))).__module__\n"
    source = source_of(home, text, parts__blocks="X = 5", unused="")
    assert set(source.code.files) == {"train.py", "parts/blocks.py"}
    home.rename(tmp_path / "gone")
    script = (
        f"from pathlib import *; from {FunctionSource.__module__} import *; print({source!r}.load(Path('copy'))(0))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "(5, 'train')\n", done.stderr


def test_an_objective_is_told_from_a_function_and_a_tune_space_is_read_from_its_file():
    space = script_sweep("SPACE")["train"]
    with pytest.raises(InputError, match="is an Optuna objective, which draws its own values"):
        make_plan(*read_sweep(script_sweep("pruning", parameters={"x": [1, 2]}), ()), Notes())
    assert read_sweep(script_sweep("nested", parameters=space), ["parameters.epochs=3"])[1].parameters == {
        "optim.lr": {"min": 1e-4, "max": 1, "log": True},
        "optim.name": {"values": ["sgd", "adam"]},
        "widths": {"value": [8, 4]},
        "epochs": 3,
    }
