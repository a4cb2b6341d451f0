"""Keeps MLflow's client quiet, and explains its errors."""

import re
from collections.abc import Iterator

from hpo.config.secrets import redact, without_secrets_of

# The environment in which MLflow contacts nobody but the tracking server, and says little.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # MLflow would retry for four minutes, and a retried create_run may create two.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}

_PACKAGES = {
    "botocore": "boto3",
    "google": "google-cloud-storage",
    "azure": "azure-storage-blob azure-storage-file-datalake azure-identity",
    "paramiko": "pysftp",
    "psycopg2": "psycopg2-binary",
    "MySQLdb": "mysqlclient",
}
"""What to install for the modules that MLflow's stores import, where the names differ."""
_LOGIN = "Check the login, usually MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, and its permissions"


def summary(error: BaseException, uri: str) -> str:
    """The root cause of an error of MLflow's in one line, without the credentials in `uri`."""
    *_, error = _causes(error)
    text = redact(str(error).strip().split("\n")[0]) or type(error).__name__
    text = re.sub(r" Response body: '\s*<.*", "", text)  # A page of HTML.
    return without_secrets_of(uri, text)[:300].rstrip(".")


def is_outage(error: BaseException) -> bool:
    """Whether the server is down, slow or busy, which may pass. Any other fault lasts until somebody mends it."""
    pattern = r"(too many|error code) (429|50[234])|database is locked|[Cc]onnection (failed|refused)"
    return any(
        isinstance(cause, ConnectionError | TimeoutError) or re.search(pattern, str(cause)) for cause in _causes(error)
    )


def remedy(error: BaseException) -> str | None:
    """What mends a fault, if that can be told."""
    for cause in _causes(error):
        if isinstance(cause, ImportError) and cause.name:
            module = cause.name.partition(".")[0]
            return f"Run `pip install {_PACKAGES.get(module, module)}`"
        if getattr(cause, "error_code", None) in ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED"):
            return _LOGIN
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
