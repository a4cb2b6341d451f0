import subprocess
import sys

import psutil
import torch

from hpo.inference.footprint import Footprint
from hpo.inference.onnx_file import write_onnx

NOTES_A_RESUME = (
    "import signal; signal.signal(signal.SIGCONT, lambda *_: print('resumed', flush=True)); print(flush=True); input()"
)


def test_a_sweeps_workers_are_suspended_while_the_time_is_taken_and_other_children_are_not(tmp_path):
    write_onnx(torch.nn.Flatten().eval(), torch.zeros(2, 1, 4, 4), file := tmp_path / "model.onnx", ["logits"], {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [
        subprocess.Popen([name, "-c", NOTES_A_RESUME], executable=sys._base_executable, **pipes)
        for name in ("ray::Worker", sys._base_executable)
    ]
    for child in children:
        child.stdout.readline()
    footprint = Footprint.of(file, int8=False)
    assert footprint.size_mb == file.stat().st_size / 1e6 and footprint.latency_ms > 0
    assert all(psutil.Process(child.pid).status() != psutil.STATUS_STOPPED for child in children)
    assert [child.communicate("\n")[0] for child in children] == ["resumed\n", ""]
