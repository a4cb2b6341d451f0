import sys

import pytest

from hpo.core.errors import InputError
from hpo.core.hyperparameter import REQUIRED, defaults_of
from hpo.models.card import ModelAssets
from hpo.sweep.plan import make_plan, read_sweep
from hpo.user_code.source_code import SourceCode
from hpo.vision.builder_parameters import declarations_of
from tests.support.builders import NETS, builder_sweep
from tests.support.sweeps import Notes, run_here

SIGNATURES = """\
from typing import Annotated, Literal, Optional
from torch import nn

def build(num_classes, lr, width: int, rate: Optional[float] = None, *more, act: Literal["relu", "gelu"] = "relu",
          sizes: list[int] = [8], gain: int | float = 1, doc: Annotated[int, "units"] = 2, bias=True, eps=0.1,
          depth=2, norm=nn.LayerNorm, later: "Unknown" = 3, prose: "how many layers" = 4, **rest): ...
"""


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def assets(source):
    return ModelAssets(dict.fromkeys(("nets.py:build", "nets.py:Net"), SourceCode({"nets.py": source.encode()})))


@pytest.mark.parametrize("preamble", ["", "from __future__ import annotations\n"])
def test_types_come_from_annotations_and_telling_defaults(preamble):
    declared = declarations_of("nets.py:build", assets(preamble + SIGNATURES))
    assert {name: each.kind for name, each in declared.items()} == {
        "width": int,
        "rate": float,
        "sizes": list,
        "gain": float,
        "doc": int,
        "bias": bool,
        "eps": float,
        **dict.fromkeys(("act", "depth", "norm", "later", "prose")),
    }
    assert (declared["width"].default, declared["act"].choices) == (REQUIRED, ("relu", "gelu"))
    assert "norm" not in defaults_of(declared)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build_net(): ...", "has no function 'build'. Did you mean 'build_net'"),
        ("def build(:", r"SyntaxError: .*nets.py, line 1"),
        ("\n1 / 0", r"ZeroDivisionError: division by zero \(nets.py, line 2\)"),
        ("import no_such_helper", "No module named 'no_such_helper'. Install it, or add its folder to PYTHONPATH"),
        ("raise SystemExit(2)", "__main__"),
        ("def build(momentum=0.1): ...", "'momentum', which is the name of an optimizer's setting"),
    ],
)
def test_a_faulty_file_is_bad_input(source, message):
    with pytest.raises(InputError, match=message):
        declarations_of("nets.py:build", assets(source))


def test_a_range_for_an_untyped_argument_needs_its_type(tmp_path):
    untyped, hidden = NETS.replace("hidden: int", "hidden"), {"min": 4, "max": 32}
    with pytest.raises(InputError, match="Add `type: int` or `type: float`"):
        make_plan(*read_sweep(builder_sweep(tmp_path, untyped, {"hidden": hidden}), ()), Notes())
    sweep = run_here(builder_sweep(tmp_path, untyped, {"hidden": {**hidden, "type": "int"}}), tmp_path)
    sizes = [(trial.num_parameters, trial.params["hidden"]) for trial in sweep.trials]
    assert len(sizes) == 4
    assert all(parameters == 55 * hidden + 3 for parameters, hidden in sizes)


def test_a_last_batch_of_one_does_not_break_batch_norm(tmp_path):
    sweep = builder_sweep(tmp_path, parameters={"batch_size": 83, "lr": 0.01})  # Of 84 training images.
    assert run_here(sweep, tmp_path).best.state == "completed"
