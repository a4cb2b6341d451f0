"""The compose file as Docker Compose reads it, and the image's recipe."""

import json
import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.compose import compose_config, new_env_file
from tests.support.servers import ROOT


@pytest.fixture(scope="module")
def env_file(tmp_path_factory):
    return new_env_file(tmp_path_factory.mktemp("compose"))


@pytest.fixture(scope="module")
def services(env_file):
    done = compose_config(env_file, "--profile", "gpu")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_every_service_is_checked_and_restarted(services):
    assert set(services) == {"postgres", "mlflow", "ray-head", "ray-worker", "ray-gpu-worker"}
    assert all(service["healthcheck"]["test"] and service["restart"] for service in services.values())


def test_only_mlflow_and_the_dashboard_are_published_and_only_on_loopback(services):
    published = {(port["host_ip"], port["published"]) for s in services.values() for port in s.get("ports", [])}
    assert published == {("127.0.0.1", "5000"), ("127.0.0.1", "8265")}


def test_gpus_are_asked_for_only_by_profile(services, env_file):
    assert services["ray-gpu-worker"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert "nvidia" not in compose_config(env_file).stdout


@pytest.mark.parametrize(
    "secret", ["POSTGRES_PASSWORD", "MLFLOW_FLASK_SERVER_SECRET_KEY", "MLFLOW_TRACKING_PASSWORD", "RAY_AUTH_TOKEN"]
)
def test_no_secret_has_a_default(env_file, tmp_path, secret):
    (tmp_path / "partial").write_text(re.sub(rf"{secret}=.*", "", env_file.read_text()))
    done = compose_config(tmp_path / "partial")
    assert done.returncode != 0
    assert f"{secret} is missing a value: make .env writes it" in done.stderr


def test_secrets_are_fresh_and_private(env_file, tmp_path):
    ours, theirs = (set(re.findall(r"\w{64}", file.read_text())) for file in (env_file, new_env_file(tmp_path)))
    assert len(ours | theirs) == 8
    assert env_file.stat().st_mode & 0o077 == 0


def test_the_image_has_its_files_drops_root_and_pins_versions_that_the_package_allows():
    recipe = (ROOT / "Dockerfile").read_text()
    assert re.findall(r"(?m)^USER (.*)", recipe) == ["1000"]
    assert all((ROOT / file).exists() for line in re.findall(r"(?m)^COPY (.*) ", recipe) for file in line.split())

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = [
        Requirement(text)
        for texts in (project["dependencies"], *project["optional-dependencies"].values())
        for text in texts
    ]
    pins = dict(re.findall(r"(?m)^(\S+)==(\S+)$", (ROOT / "docker/versions.txt").read_text()))
    assert {"torch", "ray", "optuna", "mlflow"} <= set(pins) <= {allowed.name for allowed in ranges}
    assert [r.name for r in ranges if r.name in pins and pins[r.name] not in r.specifier] == []
