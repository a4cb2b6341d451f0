import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from hpo.cli.status import print_status
from hpo.core.errors import InputError, StorageError
from hpo.storage.files import sha256_of
from hpo.storage.ledger import FORMAT, Ledger
from tests.support.processes import hpo
from tests.support.sweeps import Notes, run_here, small_sweep, write_sweep


@pytest.fixture
def folder(tmp_path):
    return run_here(small_sweep(budget={"trials": 2}), tmp_path).folder


def test_a_reader_follows_the_writer(folder):
    writer, reader = Ledger(folder), Ledger(folder)
    writer.write(replace(writer.trials[0], error="é'\"; --"), replace(writer.trials[1], number=2))
    reader.refresh()
    assert (reader.trials, reader.sweep) == (writer.trials, writer.sweep)
    assert len(reader.trials) == 3


def test_a_write_is_all_or_nothing(folder):
    ledger = Ledger(folder)
    with pytest.raises(AssertionError):
        ledger.write(replace(ledger.trials[0], error=object()), sweep=replace(ledger.sweep, error="half"))
    assert Ledger(folder).sweep.error is None


def test_a_full_disk_is_named_in_the_same_words_as_for_a_checkpoint(folder):
    with pytest.raises(StorageError, match="No space left"), Ledger(folder)._transaction("BEGIN") as database:
        database.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on a full disk.
        database.execute("UPDATE sweep SET record = zeroblob(1000000)")
    assert len(Ledger(folder).trials) == 2


def test_it_holds_no_path_of_its_own_folder(folder):
    assert str(folder.parent).encode() not in (folder / "ledger.sqlite").read_bytes()


def test_a_ledger_from_a_newer_version_is_refused_untouched(folder, tmp_path):
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    file = write_sweep(tmp_path / "sweep.yaml", small_sweep())
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for command in (("run", file, "--output", tmp_path), ("status", folder)):
        assert "written by a newer hpo" in hpo(*command, code=2).stderr
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_file_that_is_no_ledger_is_named(folder):
    (folder / "ledger.sqlite").write_text("not a database, but long enough to have a header " * 9)
    with pytest.raises(InputError, match=r"ledger.sqlite is damaged"):
        Ledger(folder)


@pytest.mark.parametrize("cut", [10, 1000, 3000, 5000])
def test_a_truncated_ledger_is_named_and_hides_no_other_sweep(folder, cut, capsys):
    shutil.copytree(folder, folder.with_name("other"))
    (ledger := folder / "ledger.sqlite").write_bytes(ledger.read_bytes().rstrip(b"\0")[:-cut])  # Not just padding.
    print_status(None, folder.parent, "json")
    listed, said = capsys.readouterr()
    assert [sweep["name"] for sweep in json.loads(listed)] == ["other"]
    assert "ledger.sqlite is damaged" in said


def test_the_checkpoints_of_an_emptied_ledger_are_neither_adopted_nor_lost(folder):
    earlier = sha256_of(folder / "trials")
    (folder / "ledger.sqlite").write_bytes(b"")
    sweep = run_here(small_sweep({"lr": {"min": 1e-9, "max": 1e-8}}), folder.parent, notes=(notes := Notes()))
    assert all(result["train_loss"] > 0.9 for trial in sweep.trials for result in trial.history)
    assert sha256_of(folder / "earlier-trials-1") == earlier
    assert "The old checkpoints are in" in notes


def test_a_first_run_killed_before_its_first_commit_starts_afresh(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "small" / "ledger.sqlite").touch()
    assert run_here(small_sweep(budget={"trials": 1}), tmp_path).state == "finished"


@pytest.mark.parametrize(
    ("stored", "shown"), [("mysql://db/x?passwd=hunter2", "mysql://db/x?passwd=***"), ("ann:hunter2@host", "host")]
)
def test_a_secret_that_an_earlier_release_stored_is_not_shown(tmp_path, stored, shown):
    folder = run_here(small_sweep(), tmp_path, jobs=0).folder
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as database, database:
        database.execute("UPDATE sweep SET record = json_set(record, '$.settings.tracking.uri', ?)", (stored,))
    assert Ledger(folder).sweep.settings.tracking.uri == shown
