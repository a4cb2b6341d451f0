"""The SQLite store that all sweeps of an output folder share."""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from hpo.core.errors import HpoError
from hpo.storage.folder import embedded_uri, mlflow_home, sqlite_uri

_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)


def artifact_root(output: Path) -> str:
    return (mlflow_home(output) / "artifacts").as_uri()


def prepare(output: Path) -> str:
    """Creates the store or follows its move, and returns its URI."""
    home = mlflow_home(output)
    home.mkdir(parents=True, exist_ok=True)
    database = home / "mlflow.db"
    with FileLock(home / "lock"):
        if not database.exists():
            _create(database, artifact_root(output))
        with suppress(sqlite3.Error):  # MLflow's tables have changed. `require_in_place` tells if that matters.
            _follow_move(database, artifact_root(output))
    return embedded_uri(output)


def require_in_place(output: Path, default_location: str) -> None:
    """Raises if the store has not followed a move. `default_location` is that of the default experiment's artifacts."""
    if (old := default_location.removesuffix("/0")) != artifact_root(output):
        raise HpoError(
            f"the store has moved, and this release of MLflow keeps looking at {old}. Move it back, or delete its "
            f"folder {mlflow_home(output).name} and run each sweep again"
        )


def _create(database: Path, artifacts: str) -> None:
    """Under another name first: MLflow cannot recover from being killed halfway through its migrations."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    staging = database.parent / "new"
    shutil.rmtree(staging, ignore_errors=True)
    SqlAlchemyStore(sqlite_uri(staging / database.name), artifacts).engine.dispose()
    (staging / database.name).replace(database)
    shutil.rmtree(staging)


def _follow_move(database: Path, artifacts: str) -> None:
    """MLflow stores absolute locations, and has no interface for changing them. This changes all of them or none.

    The default experiment's tells where the folder used to be.
    """
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        (location,) = connection.execute("SELECT artifact_location FROM experiments WHERE experiment_id = 0").fetchone()
        if (old := location.removesuffix("/0")) != artifacts:
            for table, column in _LOCATIONS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": artifacts},
                )
