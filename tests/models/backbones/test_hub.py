"""Downloads, against a hub on a loopback port that records what it is asked."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import transformers

from hpo.core.errors import InputError
from hpo.models.backbones import published
from hpo.models.weights import deserialise
from tests.support.backbones import hf_folder, hf_model

GATED_ADVICE = "Access to model owner/gated is restricted. Visit its page to ask for access."


class Handler(BaseHTTPRequestHandler):
    """Serves /OWNER/NAME/resolve/main/FILE from the server's folder OWNER/NAME."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository, _, rest = self.path.lstrip("/").partition("/resolve/")
        file = self.server.root / repository / rest.partition("/")[2]
        content = file.read_bytes() if file.is_file() else b""
        if repository == "owner/gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED_ADVICE}
        elif file.is_file():
            status, headers = 200, {"ETag": hashlib.sha256(content).hexdigest()}
        else:
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def own_hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.requests = tmp_path / "served", []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(model):
    notes = []
    return published.fetch(published.describe(model, None, Path()), notes.append), notes


@pytest.mark.parametrize("layout", ["safetensors", "bin", "shards"])
def test_a_hub_model_is_downloaded_once_and_then_needs_no_request(layout, own_hub, monkeypatch):
    conversions = []
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda name, **_: conversions.append(name))
    folder = shutil.copytree(hf_folder("vit"), own_hub.root / "owner/tiny")
    if layout == "safetensors":  # The others have no README.md, which must not be asked for again either.
        (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    else:
        model = transformers.ViTForImageClassification.from_pretrained(hf_folder("vit"))
        if layout == "bin":
            torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        else:
            model.save_pretrained(folder, max_shard_size="100KB")
        (folder / "model.safetensors").unlink()

    downloaded, notes = fetch("hf/owner/tiny")
    assert downloaded.sha256 == fetch(hf_model("vit"))[0].sha256
    assert notes[0].startswith("Downloading hf/owner/tiny")
    assert all(path.startswith("/owner/tiny/resolve/main/") for path in own_hub.requests)

    own_hub.requests.clear()
    cached, (note,) = fetch("hf/owner/tiny")
    assert (cached.sha256, own_hub.requests, conversions) == (downloaded.sha256, [], [])
    assert ("licence: mit" if layout == "safetensors" else "licence: unknown") in note


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_timm_model_is_downloaded_once_and_then_needs_no_request(file, own_hub):
    state = timm.create_model("test_resnet").state_dict()
    (folder := own_hub.root / "timm/test_resnet.r160_in1k").mkdir(parents=True)
    (torch.save if file.endswith(".bin") else safetensors.torch.save_file)(state, folder / file)
    fetch("timm/test_resnet")

    own_hub.requests.clear()
    found = deserialise(fetch("timm/test_resnet")[0].content)
    assert own_hub.requests == []
    torch.testing.assert_close(found, {name: tensor for name, tensor in state.items() if not name.startswith("fc.")})


def test_a_gated_model_is_refused_with_the_hubs_own_advice(own_hub):
    with pytest.raises(InputError, match=f"(?s){GATED_ADVICE}.*hf auth login"):
        fetch("hf/owner/gated")
