import json

import pytest

import hpo
from hpo.cli.commands import compare
from hpo.core.errors import InputError
from tests.support.sweeps import run_here, small_folder, small_sweep


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    """One that has learnt nothing and one that has, on different splits of the same images."""
    output, data = tmp_path_factory.mktemp("runs"), {"path": str(small_folder()), "test_fraction": 0.45}
    return [
        run_here(
            small_sweep({"lr": lr, "epochs": 10}, name=name, data=data | {"seed": seed}, budget={"trials": 1}), output
        )
        for seed, (name, lr) in enumerate({"old": 1e-9, "new": 1e-2}.items())
    ]


@pytest.mark.parametrize("path", [None, small_folder], ids=["the test split", "a folder"])
def test_both_are_scored_on_just_the_images_that_neither_has_seen(path, sweeps, capsys):
    old, new = (hpo.evaluate(sweep).predictions for sweep in sweeps)
    both = old.merge(new, on=["path", "label"], suffixes=("_old", "_new"))
    capsys.readouterr()
    compare(*(str(sweep.folder) for sweep in sweeps), path and path(), as_json=True)
    found = json.loads(capsys.readouterr().out)
    gains = (both["predicted_new"] == both["label"]).astype(int) - (both["predicted_old"] == both["label"])
    assert (found["images"], found["difference"]) == (len(both), pytest.approx(gains.mean()))
    assert 0 < found["interval"][0] < found["difference"] and found["verdict"].startswith("NEW is more accurate")
    for name, gain in gains.groupby(both["label"]).mean().items():
        assert found["classes"][name]["difference"] == pytest.approx(gain)
    assert {row["path"] for row in found["disagreements"]} == set(both.query("predicted_old != predicted_new")["path"])


def test_the_words_name_a_loss_and_a_tie(sweeps, tmp_path, capsys):
    old, new = (str(sweep.folder) for sweep in sweeps)
    compare(new, str(hpo.export(old, tmp_path / "old")))
    assert "NEW is less accurate, by more than chance would explain. NEW misses more" in capsys.readouterr().out
    assert hpo.compare(new, new).verdict == "The difference in accuracy could be chance."
    with pytest.raises(InputError, match="Name labelled images after it"):
        hpo.compare(tmp_path / "old", tmp_path / "old")
