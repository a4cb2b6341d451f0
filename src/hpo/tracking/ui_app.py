"""The MLflow server as `hpo ui` runs it: MLflow's own app, with `keep_view.js` added to its page.

pyproject.toml registers `create_app` as an `mlflow.app` plugin.
"""

from importlib.resources import files
from typing import Any

from flask import Response, request


def create_app() -> Any:
    from mlflow.server import app as flask_app
    from mlflow.server.fastapi_app import app

    script = b"<head><script>%s</script>" % files(__package__).joinpath("keep_view.js").read_bytes()

    @flask_app.after_request
    def add_script(response: Response) -> Response:
        if request.path == "/" and response.status_code == 200 and response.mimetype == "text/html":
            response.direct_passthrough = False
            response.set_data(response.get_data().replace(b"<head>", script, 1))
            for validator in ("ETag", "Last-Modified"):  # They are those of the page without the script.
                response.headers.remove(validator)
        return response

    return app
