"""MLflow's errors in one line, without credentials."""

from urllib.parse import unquote

from hpo.domain.secrets import redact


def summary(error: BaseException, uri: str) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    text = redact(str(error).strip().split("\n")[0]) or type(error).__name__
    if password := uri.partition("://")[2].rpartition("@")[0].partition(":")[2]:
        text = text.replace(password, "***").replace(unquote(password), "***")
    return text[:300].rstrip(".")
