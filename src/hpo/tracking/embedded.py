"""The SQLite store that all sweeps of an output folder share."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from filelock import FileLock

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
        _follow_move(database, artifact_root(output))
    return embedded_uri(output)


def experiment_with(output: Path, tag: str) -> str | None:
    """The newest experiment that has this tag, found without the seconds that importing MLflow takes."""
    with closing(sqlite3.connect(mlflow_home(output) / "mlflow.db", timeout=60)) as connection:
        (found,) = connection.execute("SELECT max(experiment_id) FROM experiment_tags WHERE key = ?", (tag,)).fetchone()
    return None if found is None else str(found)


def _create(database: Path, artifacts: str) -> None:
    """Under another name first: MLflow cannot recover from being killed halfway through its migrations."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    staging = database.parent / "new"
    shutil.rmtree(staging, ignore_errors=True)
    SqlAlchemyStore(sqlite_uri(staging / database.name), artifacts).engine.dispose()
    (staging / database.name).replace(database)
    shutil.rmtree(staging)


def _follow_move(database: Path, artifacts: str) -> None:
    """MLflow stores absolute locations. The default experiment's tells where the folder used to be."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        (location,) = connection.execute("SELECT artifact_location FROM experiments WHERE experiment_id = 0").fetchone()
        if (old := location.removesuffix("/0")) != artifacts:
            for table, column in _LOCATIONS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": artifacts},
                )
