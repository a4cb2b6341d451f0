from safetensors import safe_open

from tests.support.sweeps import run_here, small_sweep


def test_disk_use_is_bounded_and_nothing_in_the_folder_is_a_pickle(tmp_path):
    sweep = run_here(small_sweep(budget={"trials": 24}, keep_checkpoints=2, search={"max_paused": 3}), tmp_path)

    def holders(kind):
        return {int(file.parent.name) for file in sweep.folder.glob(f"trials/*/{kind}-*")}

    paused = {trial.number for trial in sweep.trials if trial.state == "paused"}
    assert holders("state") == paused
    assert 0 < len(paused) <= 3
    assert sweep.best.number in holders("weights")
    assert len(holders("weights") - paused) <= 2
    assert "stopped" in {trial.state for trial in sweep.trials}

    files = [file for file in sweep.folder.rglob("*") if file.is_file() and file.name not in ("lock", "ledger.sqlite")]
    assert len(files) <= 2 + 4 * len(paused)
    for file in files:
        with safe_open(file, framework="numpy") as tensors:
            assert tensors.keys()
