"""Keeps the credentials in a URI out of whatever is shown or stored."""

import re

_USER_INFO = re.compile(r"(?<=://)(?!/)\S*@")
_SECRET_QUERY = re.compile(r"(?i)([?&;][\w-]*(?:password|pwd|token|secret|key|signature)[\w-]*=)[^&\s'\"]*")


def redact(text: str) -> str:
    return _SECRET_QUERY.sub(r"\1***", _USER_INFO.sub("", text))
