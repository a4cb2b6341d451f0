"""Files from the Hugging Face hub. One that is in the hub's cache is used as it is, with no request to the network."""

import os
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path
from types import ModuleType

from hpo.core.errors import InputError

CONFIG, WEIGHTS, PICKLED_WEIGHTS = "config.json", "model.safetensors", "pytorch_model.bin"
_TIMEOUT_SECONDS = 10


class HubError(InputError):
    """A file is not in the cache, and cannot be downloaded."""

    def __init__(self, repository: str, cause: Exception) -> None:
        # All lines are kept. The later ones hold the hub's advice, such as where to ask for access to a gated model.
        self.reason = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
        self.status: int | None = getattr(getattr(cause, "response", None), "status_code", None)
        """The HTTP status, if the hub answered."""
        advice = (
            "Check the name. Run once where huggingface.co can be reached, or point HF_HOME at a cache that has it."
        )
        if self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            advice = "Check the name. For a gated or private model, log in with `hf auth login`, or set HF_TOKEN."
        super().__init__(f"{repository} could not be fetched: {self.reason}.\n{advice}")


def client() -> ModuleType:
    """Imports the hub's client with its telemetry off. Call it before importing timm or transformers."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    return huggingface_hub


def cached(repository: str, name: str) -> Path | None:
    found = client().try_to_load_from_cache(repository, name)
    return Path(found) if isinstance(found, str) else None


def download_size(repository: str, name: str) -> int:
    """The file's bytes. Unlike a download, this is tried only once, so it fails quickly where there is no network."""
    hub = client()
    try:
        return int(hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=_TIMEOUT_SECONDS).size or 0)
    except Exception as error:  # The client passes on the errors of its HTTP library, which has changed before.
        raise HubError(repository, error) from error


def fetch(repository: str, name: str, announce: Callable[[int], None] = lambda size: None) -> Path:
    """The file's path in the cache. `announce` is given its size in bytes, if it has to be downloaded."""
    if path := cached(repository, name):
        return path
    announce(download_size(repository, name))
    try:
        return Path(client().hf_hub_download(repository, name))
    except Exception as error:
        raise HubError(repository, error) from error


def fetch_first(repository: str, names: Sequence[str], announce: Callable[[int], None] = lambda size: None) -> Path:
    """The path of one of several alternative files: the first that is cached, or else the first that the hub has."""
    for name in names:
        if path := cached(repository, name):
            return path
    absent = []
    for name in names:
        try:
            return fetch(repository, name, announce)
        except HubError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            absent.append(error)
    raise absent[0]
