from dataclasses import replace

import pytest
from safetensors import safe_open

from hpo.core.job import Progress
from hpo.core.trial import SavedFile
from hpo.storage.ledger import Ledger
from tests.support.invented import invented_result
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
    assert len(files) <= 3 + 4 * len(paused)  # One is the record of the split.
    for file in files:
        with safe_open(file, framework="numpy") as tensors:
            assert tensors.keys()


def test_a_commit_that_is_repeated_changes_nothing(tmp_path):
    checkpoints = Ledger(run_here(small_sweep(), tmp_path, jobs=0).folder).checkpoints
    progress = Progress((replace(invented_result(0.25, 0.5), state=SavedFile("checkpoint-0001")),))
    checkpoints.stage(0, 1, "checkpoint-0001/model", b"weights")
    assert checkpoints.commit(0, 1, progress) == checkpoints.commit(0, 1, progress) == checkpoints.progress(0).history
    assert (checkpoints.folder(0) / "checkpoint-0001/model").read_bytes() == b"weights"
    assert checkpoints.progress(0).history[0].epoch == 0.25
