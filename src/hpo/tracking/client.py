"""Keeps MLflow's client quiet, and shortens its errors."""

from urllib.parse import unquote

from hpo.core.secrets import redact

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


def summary(error: BaseException, uri: str) -> str:
    """The root cause of an error of MLflow's in one line, without the credentials in `uri`."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    text = redact(str(error).strip().split("\n")[0]) or type(error).__name__
    if password := uri.partition("://")[2].rpartition("@")[0].partition(":")[2]:
        text = text.replace(password, "***").replace(unquote(password), "***")
    return text[:300].rstrip(".")
