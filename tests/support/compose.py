"""Starts the services of docker-compose.yml without a container engine: the same commands, on loopback addresses."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.processes import free_port, lacking, program
from tests.support.servers import PATH, ROOT, Server, own_network, short_folder

MLFLOW, DASHBOARD, HEAD = "http://127.0.0.1:5000", "http://127.0.0.1:8265", "127.0.0.2"
SEVERAL_NODES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}


def new_env_file(folder):
    """By the documented command."""
    (folder / "docker").symlink_to(ROOT / "docker")
    make = [program("make"), "--file", ROOT / "Makefile", f"PYTHON={sys.executable}", ".env"]
    subprocess.run(make, cwd=folder, check=True, capture_output=True)
    return folder / ".env"


def compose_config(env_file, *options):
    command = [program("docker-compose"), "--env-file", env_file, *options, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env={"PATH": PATH}, capture_output=True, text=True)


@contextmanager
def native_stack():
    with own_network(), short_folder() as folder, Stack(folder) as stack:
        yield stack


class Stack(ExitStack):
    """Each machine has a folder of its own in place of its volumes."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.servers, self._checks = folder, {}, {}
        env_file = new_env_file(folder)
        self.secrets = dict(re.findall(r"(?m)^(\w+)=(.*)$", env_file.read_text()))
        self._services = json.loads(compose_config(env_file).stdout)["services"]

    def start_postgres(self):
        """What the image's entry point does, with Debian's programs."""
        programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None) or lacking("PostgreSQL")
        settings, home = self._services["postgres"]["environment"], self.folder / "postgres"
        self.folder.chmod(0o755)
        home.mkdir()
        shutil.chown(home, "postgres")
        (home / "password").write_text(settings["POSTGRES_PASSWORD"])
        options = {"cwd": home, "user": "postgres", "check": True, "capture_output": True, "text": True}
        login = ["--auth=scram-sha-256", f"--username={settings['POSTGRES_USER']}", "--pwfile=password"]
        subprocess.run([programs / "initdb", "--no-sync", "--encoding=UTF8", *login, "data"], **options)
        server, create = [programs / "postgres", "-D", "data"], f"CREATE DATABASE {settings['POSTGRES_DB']}"
        subprocess.run([server[0], "--single", *server[1:], "postgres"], input=create, **options)
        self.servers["postgres"] = self.enter_context(Server([*server, "-k", home], home / "log", user="postgres"))
        self._checks["postgres"] = self._services["postgres"]["healthcheck"]["test"][1:]

    def start(self, service, *options, machine=None, wrapper=(), env=None):
        machine, settings = machine or service, self._services[service]
        (home := self.folder / machine / "home/hpo").mkdir(parents=True)
        for file in ("mlflow-auth.ini", "ray_bootstrap_config.yaml"):  # As the Dockerfile does.
            shutil.copy(ROOT / "docker" / file, home)
        changes = {
            r"^postgres$|\bmlflow(?=:5000)": "127.0.0.1",
            r"\bray-head(?=:)": HEAD,
            r"^(?=/(home|artifacts|sweeps|cache)\b)": str(self.folder / machine),
            r"^2000000000$": "80000000",
            r"\b52365\b": str(free_port()),
        }

        def here(text):
            for pattern, replacement in changes.items():
                text = re.sub(pattern, replacement, text)
            return text

        env = {
            "HOME": str(home),
            **{name: here(value) for name, value in settings["environment"].items()},
            **(env or {}),
        }
        command = [*wrapper, *map(here, settings["command"]), *options]
        self.servers[machine] = self.enter_context(Server(command, home / "log", env))
        self._checks[machine] = [*map(here, settings["healthcheck"]["test"][1:])]

    def start_head(self):
        self.start("ray-head", f"--temp-dir={self.folder}/ray-head", *_node_options(HEAD), env=SEVERAL_NODES)

    def start_worker(self, ip, *, cpus, hidden):
        """It has one logical GPU, and finds the `hidden` folders empty."""
        mounts = "".join(f"mount -t tmpfs none '{folder}' && " for folder in hidden)
        wrapper = [program("unshare"), "--mount", "sh", "-c", f'{mounts}exec "$@"', "sh"]
        options = [f"--num-cpus={cpus}", "--num-gpus=1", f"--temp-dir={self.folder}/{ip}", *_node_options(ip)]
        env = SEVERAL_NODES | {"MACHINE": ip, "HPO_LOGICAL_GPUS": "1"}
        self.start("ray-worker", *options, machine=ip, wrapper=wrapper, env=env)

    def wait_until_healthy(self, machine):
        """By the service's own health check."""
        check = {"args": self._checks[machine], "env": {"PATH": PATH}, "capture_output": True}
        self.servers[machine].wait_until(lambda: subprocess.run(**check).returncode == 0)


def _node_options(ip):
    """What lets several nodes share a machine."""
    return [f"--node-ip-address={ip}", "--min-worker-port=0", "--max-worker-port=0"]
