"""Where the MLflow store of an output folder lies. No sweep can have its name."""

from pathlib import Path
from urllib.parse import quote


def mlflow_home(output: Path) -> Path:
    return output.resolve() / ".mlflow"


def sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"


def embedded_uri(output: Path) -> str:
    return sqlite_uri(mlflow_home(output) / "mlflow.db")
