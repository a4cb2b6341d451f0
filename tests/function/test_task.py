import re

import pytest

from hpo.core.errors import InputError
from hpo.sweep.plan import make_plan, read_sweep
from tests.support import functions
from tests.support.sweeps import Notes, function_sweep, run_here

pytestmark = pytest.mark.usefixtures("trusted_import")


@pytest.mark.parametrize(
    ("parameters", "sections", "message"),
    [
        ({}, {"metric": "loss"}, r"metric: 'loss' needs a mode. Write \{name: loss, mode: min\}"),
        ({}, {"metric": {"name": "loss", "goal": "min"}}, "'goal' is an unknown key"),
        ({}, {"metric": {"name": "loss", "mode": "lowest"}}, "Write `min` if lower is better"),
        ({}, {"train": "train.py"}, "train: 'train.py' does not name a function"),
        ({}, {"train": lambda config: 1}, "defined at the top level"),
        ({}, {"train": "nowhere.py:train"}, "train: .*nowhere.py cannot be read"),
        ({}, {"data": {"dataset": "mnist"}}, "Remove `data`, or remove `train`"),
        ({}, {"tracking": {"register": "name"}}, "no model to register"),
        ({"epochs": 0}, {}, "parameters.epochs: 0 is not a whole number from 1"),
        ({"kernel": ["rbf", "poly"], "degree": {"value": 3, "when": 'kernel == "polly"'}}, {}, "Did you mean 'poly'"),
    ],
)
def test_a_bad_sweep_file_names_its_key_and_the_fix(tmp_path, parameters, sections, message):
    with pytest.raises(InputError, match=message):
        make_plan(*read_sweep(function_sweep(tmp_path, "resuming", parameters, **sections), ()), Notes())


def test_a_range_is_of_floats_and_one_that_looks_whole_gets_a_warning(tmp_path):
    ranges = {"x": {"min": -5, "max": 5}, "hidden": {"min": 16, "max": 64}, "c": {"min": 1, "max": 9, "type": "float"}}
    make_plan(*read_sweep(function_sweep(tmp_path, "resuming", ranges), ()), notes := Notes())
    (warning,) = notes.lines
    assert "parameters.hidden: This range gives floats. Add `type: int`" in warning


def test_from_python_the_function_itself_may_be_given_and_a_target_may_be_negative(tmp_path):
    sweep = function_sweep(tmp_path, "", train=functions.yielding, budget={"trials": 2, "target": -1})
    assert len(run_here(sweep, tmp_path).best.history) == 3


def test_an_edit_must_be_accepted_and_another_function_is_refused(tmp_path):
    def run(text, name="train", **keys):
        (tmp_path / "code.py").write_text(text)
        sweep = function_sweep(tmp_path, "", train=f"{tmp_path}/code.py:{name}", budget={"trials": 1}, **keys)
        run_here(sweep, tmp_path, notes=(notes := Notes()))
        return notes

    first, second = "train = other = lambda config: 1", "train = other = lambda config: 2"
    run(first)
    with pytest.raises(InputError, match=r"train: The code in code.py has changed.*paused trials resume") as refusal:
        run(second)
    assert "Changed the code in code.py" in run(
        second, accept_code=re.search(r"accept_code=(\w+)", str(refusal.value))[1]
    )
    assert {file.read_text() for file in tmp_path.glob("own/code/*/code.py")} == {first, second}
    with pytest.raises(InputError, match=r"train: This was .*code.py:train and is now .*code.py:other"):
        run(second, "other")
