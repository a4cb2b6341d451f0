import pytest
from safetensors import safe_open

from tests.support.sweeps import run_here, small_sweep


@pytest.mark.parametrize("jobs", [20, None], ids=["midway", "at the end"])
def test_disk_use_is_bounded_and_nothing_in_the_folder_is_a_pickle(jobs, tmp_path):
    settings = small_sweep(budget={"trials": 24}, keep_checkpoints=2, search={"max_paused": 3})
    sweep = run_here(settings, tmp_path, jobs=jobs)

    def holders(kind):
        return {int(file.parent.name) for file in sweep.folder.glob(f"trials/*/{kind}-*")}

    paused = {trial.number for trial in sweep.trials if trial.state == "paused"}
    assert holders("state") == paused
    assert len(paused) <= 3
    assert paused or not jobs  # The last ones may all be promoted.
    assert sweep.best.number in holders("weights")
    assert len(holders("weights") - paused) <= 2
    assert "stopped" in {trial.state for trial in sweep.trials}

    files = [
        file
        for file in sweep.folder.rglob("*")
        if file.is_file() and file.suffix not in ("", ".sqlite", ".html", ".json")
    ]
    assert len(files) <= 2 + 4 * len(paused)
    for file in files:
        with safe_open(file, framework="numpy") as tensors:
            assert tensors.keys()
