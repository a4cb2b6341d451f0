"""Where Databricks' MLflow differs from a server of one's own. This follows MLflow's source, and is untried there."""

import os
from urllib.parse import urlsplit

from hpo.config.document import Document
from hpo.config.settings import Tracking


def is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks://")


def require_usable(document: Document, tracking: Tracking, uri: str) -> None:
    """Refuses, before any training, the settings that Databricks would refuse after it."""
    if uri.startswith("databricks") and not is_databricks(uri):
        message = f"'{uri}' is no tracking server. Write `databricks`, or `databricks://PROFILE`."
        raise document.error(("tracking", "uri"), message)
    registry = os.environ.get("MLFLOW_REGISTRY_URI") or ("databricks-uc" if is_databricks(uri) else "")
    if registry.startswith("databricks-uc") and tracking.register_as and tracking.register_as.count(".") != 2:
        message = "Databricks registers models in Unity Catalog. Write the name as CATALOG.SCHEMA.MODEL."
        raise document.error(("tracking", "register"), message)


def experiment_path(name: str, uri: str) -> str:
    """An experiment's name is an absolute path in the workspace. Any other is put in the user's own folder."""
    if name.startswith("/"):
        return name
    from databricks.sdk import WorkspaceClient

    user = WorkspaceClient(profile=urlsplit(uri).netloc or None).current_user.me()
    return f"/Users/{user.user_name}/{name}"
