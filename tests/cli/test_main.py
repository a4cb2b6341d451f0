"""What reaches the terminal: never a traceback, and never a user's control characters."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hpo.cli import main
from hpo.cli.commands import check, predict
from tests.support.processes import HPO
from tests.support.sweeps import run_here, small_folder, small_sweep, write_sweep


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_line():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*HPO, "--version"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left on device" in done.stderr


def test_an_unexpected_fault_is_named_and_its_traceback_is_saved(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["hpo", "status"])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("hpo.cli.status.print_status", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="1"):
        main()
    said = capsys.readouterr().err
    assert ("ZeroDivisionError" in said, "Traceback" in said) == (True, False)
    assert "1 / 0" in Path(said.split()[-1]).read_text()


def test_control_characters_in_class_and_file_names_are_escaped(tmp_path, capsys):
    for index, source in enumerate(sorted(small_folder().iterdir())):
        shutil.copytree(source, folder := tmp_path / "images" / f"a\x1b[2J\x9b{index}")
    (folder / "\x1b]0;title\x07.png").write_text("not an image")
    image = shutil.copy(folder / "0.png", tmp_path / "new\r\x1b[1m.png")
    file = write_sweep(tmp_path / "sweep.yaml", small_sweep({"lr": 0.01}, data={"path": str(tmp_path / "images")}))
    check(file)
    predict(str(run_here(file, tmp_path).folder), [str(image)])
    said = "".join(capsys.readouterr())
    assert all(escaped in said for escaped in (r"a\x1b[2J\x9b0", r"\x1b]0;title\x07.png", r"new\r\x1b[1m.png"))
    assert not set(said) & set("\x1b\x9b\x07\r")
