"""The ledger: the SQLite file that records a sweep. The driver writes it, and anyone may read it or add an order."""

import errno
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from hpo.core.errors import InputError, StorageError
from hpo.core.trial import Trial
from hpo.storage.checkpoints import Checkpoints
from hpo.storage.folder import LEDGER
from hpo.storage.migrations import (
    sweep_from_format_1,
    sweep_from_format_2,
    sweep_from_format_3,
    trial_from_format_1,
    trials_from_format_3,
)
from hpo.storage.records import Order, SweepRecord, decode_order, decode_sweep, decode_trial, encode

FORMAT = 4
_SCHEMA = (
    "CREATE TABLE sweep (id INTEGER PRIMARY KEY CHECK (id = 0), record TEXT NOT NULL)",
    "CREATE TABLE trials (number INTEGER PRIMARY KEY, revision INTEGER NOT NULL, record TEXT NOT NULL)",
    "CREATE INDEX trials_by_revision ON trials (revision)",
)
_ORDERS = "CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, record TEXT NOT NULL)"
_ATTACHMENTS = "CREATE TABLE IF NOT EXISTS attachments (name TEXT PRIMARY KEY, content BLOB NOT NULL)"


class Ledger:
    """A copy of the ledger in memory. `refresh` reads what others have written, and `write` updates file and copy.

    A ledger of an earlier format is read as if it had today's, and stays unchanged on disk until the first `write`.
    That one migrates it in the same transaction, so a kill leaves either the old format or the new.

    The journal stays in SQLite's default mode, because a write-ahead log does not work on NFS.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.trials: list[Trial] = []
        """All trials, indexed by their number."""
        self._sweep: SweepRecord | None = None
        self._format = 0
        self.revision = 0
        """Counts the writes of trials. Each row has the revision that wrote it, so a reader fetches only new ones."""
        self._revisions: dict[int, int] = {}
        self.refresh()

    @property
    def exists(self) -> bool:
        return self._sweep is not None

    @property
    def sweep(self) -> SweepRecord:
        if self._sweep is None:
            raise InputError(f"The sweep in {self.folder} has recorded nothing yet. `hpo run` starts it.")
        return self._sweep

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder, self.sweep)

    def refresh(self) -> None:
        """Reads what has changed since the last call."""
        if not (self.folder / LEDGER).exists():
            return
        with self._transaction("BEGIN") as database:
            (found,) = database.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise InputError(
                    f"{self.folder} was written by a newer hpo (format {found}; this one reads up to {FORMAT}), "
                    "and is left untouched. Upgrade hpo to open it."
                )
            if found == 0:  # The first run was killed before its first commit.
                return
            # Damage may otherwise pass for a ledger with fewer trials.
            if not self.exists and (fault := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise self._damaged(fault.splitlines()[-1])
            (sweep,) = database.execute("SELECT record FROM sweep").fetchone() or ("",)
            query = "SELECT revision, record FROM trials WHERE revision > ? ORDER BY number"
            rows = database.execute(query, (self.revision,)).fetchall()
        try:
            self._decode(found, sweep, rows)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._damaged("a record cannot be read") from None

    def _decode(self, found: int, sweep: str, rows: list[tuple[int, str]]) -> None:
        self._format = found
        fields = json.loads(sweep)
        for migrate in (sweep_from_format_1, sweep_from_format_2, sweep_from_format_3)[found - 1 :]:
            fields = migrate(fields)
        self._sweep = decode_sweep(fields)
        trials = [json.loads(record) for _, record in rows]
        if found == 1:
            trials = [trial_from_format_1(trial, self._sweep.metric.name, self.folder) for trial in trials]
        elif found <= 3:
            trials_from_format_3(trials, self._sweep.metric, self.checkpoints.saved_history)
        for (revision, _), trial in zip(rows, trials, strict=True):
            self._remember(decode_trial(trial), revision)

    def trials_since(self, revision: int) -> list[Trial]:
        return [trial for trial in self.trials if self._revisions[trial.number] > revision]

    def orders(self) -> dict[int, Order]:
        """All that the file has now, by their ids, in the order in which they were given."""
        with self._transaction("BEGIN") as database:
            exists = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'orders'").fetchone()
            rows = database.execute("SELECT id, record FROM orders ORDER BY id").fetchall() if exists else []
        return {number: decode_order(json.loads(record)) for number, record in rows}

    def attachments(self) -> dict[str, bytes]:
        """What a script needs in order to continue its search, by name. Only `hpo run` of that script reads them."""
        with self._transaction("BEGIN") as database:
            exists = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'attachments'").fetchone()
            return dict(database.execute("SELECT name, content FROM attachments")) if exists else {}

    def add_order(self, order: Order) -> int:
        """Returns its id. It changes nothing else, so it needs no lock on the sweep."""
        with self._transaction("BEGIN IMMEDIATE") as database:
            database.execute(_ORDERS)
            return int(database.execute("INSERT INTO orders VALUES (NULL, ?)", (encode(order),)).lastrowid or 0)

    def write(
        self,
        *trials: Trial,
        sweep: SweepRecord | None = None,
        order: tuple[int, Order] | None = None,
        attachments: Mapping[str, bytes] | None = None,
    ) -> None:
        """Stores all of these or none. `order` is the outcome of the order with that id."""
        if not trials and sweep is None:
            return
        if self.exists and self._format < FORMAT:
            every_trial = {trial.number: trial for trial in (*self.trials, *trials)}
            trials, sweep = tuple(map(self.checkpoints.add_digests, every_trial.values())), sweep or self.sweep
        revision = self.revision + 1
        with self._transaction("BEGIN IMMEDIATE") as database:
            for statement in () if self.exists else _SCHEMA:
                database.execute(statement)
            if self._format < FORMAT:
                database.execute(f"PRAGMA user_version = {FORMAT}")
            if sweep is not None:
                database.execute("REPLACE INTO sweep VALUES (0, ?)", (encode(sweep),))
            if order is not None:
                database.execute("REPLACE INTO orders VALUES (?, ?)", (order[0], encode(order[1])))
            if attachments:
                database.execute(_ATTACHMENTS)
                database.executemany("REPLACE INTO attachments VALUES (?, ?)", attachments.items())
            database.executemany(
                "REPLACE INTO trials VALUES (?, ?, ?)", [(t.number, revision, encode(t)) for t in trials]
            )
        self._sweep, self._format = sweep or self._sweep, FORMAT
        for trial in trials:
            self._remember(trial, revision)

    def note_run_ids(self, run_ids: Mapping[int | None, str]) -> None:
        """Records the MLflow run of each of these trials, and under None that of the sweep."""
        trials = [replace(self.trials[n], mlflow_run_id=run_id) for n, run_id in run_ids.items() if n is not None]
        if run_ids:
            self.write(*trials, sweep=replace(self.sweep, mlflow_run_id=run_ids.get(None, self.sweep.mlflow_run_id)))

    def _damaged(self, cause: object) -> InputError:
        return InputError(
            f"{self.folder / LEDGER} is damaged: {cause}. Restore it from a backup, or delete it to start anew. "
            f"Either way, the checkpoints in {self.folder / 'trials'} are kept, and `hpo export` takes a weights file."
        )

    def _remember(self, trial: Trial, revision: int) -> None:
        self.trials[trial.number : trial.number + 1] = [trial]
        self._revisions[trial.number] = revision
        self.revision = max(self.revision, revision)

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        path = self.folder / LEDGER
        try:
            with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as database:
                database.execute(begin)
                yield database
                database.execute("COMMIT")
        except sqlite3.OperationalError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)  # Undecodable text has none.
            # A table or a text is broken, or the file is cut off.
            if code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_IOERR_SHORT_READ):
                raise self._damaged(str(error)[:100]) from None
            is_full = code == sqlite3.SQLITE_FULL
            raise StorageError.at(path, os.strerror(errno.ENOSPC) if is_full else error) from None
        except sqlite3.DatabaseError as error:
            raise self._damaged(error) from None
