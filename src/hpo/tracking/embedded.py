"""The SQLite store that all sweeps of an output folder share."""

import shutil
from itertools import count
from pathlib import Path

from filelock import FileLock

from hpo.storage.folder import embedded_uri, mlflow_home, sqlite_uri


def artifact_root(output: Path) -> str:
    return (mlflow_home(output) / "artifacts").as_uri()


def prepare(output: Path) -> str:
    """Creates the store if there is none, and returns its URI.

    MLflow stores absolute paths, and has no interface for changing them. So the store of a folder that has been moved
    is set aside in `moved-1` or the like, and the ledgers fill a new one.
    """
    home = mlflow_home(output)
    home.mkdir(parents=True, exist_ok=True)
    database = home / "mlflow.db"
    with FileLock(home / "lock"):
        if database.exists() and _has_moved(output):
            aside = next(folder for number in count(1) if not (folder := home / f"moved-{number}").exists())
            aside.mkdir()
            for path in (*home.glob("artifacts"), database):
                path.rename(aside / path.name)
        if not database.exists():
            _create(database, artifact_root(output))
    return embedded_uri(output)


def _has_moved(output: Path) -> bool:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    store = SqlAlchemyStore(embedded_uri(output), artifact_root(output))
    location: str = store.get_experiment("0").artifact_location
    store.engine.dispose()
    return location != f"{artifact_root(output)}/0"


def _create(database: Path, artifacts: str) -> None:
    """Under another name first: MLflow cannot recover from being killed halfway through its migrations."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    staging = database.parent / "new"
    shutil.rmtree(staging, ignore_errors=True)
    SqlAlchemyStore(sqlite_uri(staging / database.name), artifacts).engine.dispose()
    (staging / database.name).replace(database)
    shutil.rmtree(staging)
