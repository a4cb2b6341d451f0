import json
import shlex
import subprocess

from tests.support.processes import HPO, isolated
from tests.support.sweeps import curves, run_here, witnessed_sweep, write_sweep


def test_a_full_disk_is_named_and_the_sweep_goes_on_once_there_is_room(tmp_path):
    def sweep(home):
        search = {"early_stopping": "none"}
        return witnessed_sweep(home, {"ballast": 2_000_000}, search=search, resources={"max_concurrent": 1})

    file, disk, rescued = write_sweep(tmp_path / "sweep.yaml", sweep(tmp_path)), tmp_path / "disk", tmp_path / "rescued"
    disk.mkdir()
    script = [
        ["mount", "-t", "tmpfs", "-o", "size=14m", "tmpfs", disk],
        [*HPO, "run", file, "--output", disk],
        ["cp", "-r", disk, rescued],
        [*HPO, "status", disk / "small", "--json"],
    ]
    lines = "\n".join(f'{shlex.join(map(str, line))} || echo "exit $?" >&2' for line in script)
    done = subprocess.run([*isolated("--mount"), "sh", "-c", lines], capture_output=True, text=True)
    *_, message, ending = done.stderr.splitlines()
    assert ending == "exit 2" and "Traceback" not in done.stderr
    assert str(disk) in message and "No space left" in message and "same command" in message
    status = json.loads(done.stdout)
    assert status["state"] == "interrupted" and status["trials"][0]["history"]

    mended = run_here(sweep(tmp_path), rescued)
    assert mended.trials[0].history[0] == status["trials"][0]["history"][0]
    assert curves(mended) == curves(run_here(sweep(tmp_path), tmp_path / "calm"))
