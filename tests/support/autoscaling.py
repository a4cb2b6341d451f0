"""Ray's autoscaler with its provider for tests, which starts each node as processes on this machine.

Ray's own `AutoscalingCluster` wraps the same provider, but begins and ends by stopping every Ray on the machine.
"""

import json
import os
import secrets
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.support.processes import program
from tests.support.servers import ROOT, Server, own_network, short_folder
from tests.support.sweeps import write_sweep

ADDRESS = "127.0.0.1:6379"
_STORE_BYTES = 80_000_000
_PROVIDER = {
    "type": "external",  # As `fake_multinode`, it needs a file that Ray's wheel lacks.
    "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
    "head_node_id": "f" * 51 + "00000",
    **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True),
    "launch_multiple": True,
}
_FAST_CLOCK = """\
import os, time

if os.environ.get("RAY_NODE_TYPE_NAME") == "worker":
    time.time = lambda real=time.time: real() + 3600
"""
_DRIVER = """\
import sys
from hpo.engine import autoscaling, ray_engine
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.runner import run_sweep

autoscaling._GPU_PATIENCE_SECONDS = float(sys.argv[4])
run_sweep(*sys.argv[1:3], engine=ray_engine.RayEngine(sys.argv[3]), reporter=ProgressReporter(), mirrored=False)
"""
_MEASURER = """\
import pathlib, sys
from hpo.vision.starter.hardware import measure_hardware
from hpo.vision.starter.images import settings_for_images

print(measure_hardware(settings_for_images(pathlib.Path("photos"), ()), sys.argv[1], print))
"""


@contextmanager
def autoscaling_cluster(version):
    with own_network(), short_folder() as folder, AutoscalingCluster(folder, version) as cluster:
        yield cluster


class AutoscalingCluster(ExitStack):
    """A head without cores. The clocks of the nodes that it launches are an hour ahead."""

    def __init__(self, folder, version):
        super().__init__()
        self.folder = folder
        (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # No look-up of cloud metadata.
        (folder / "sitecustomize.py").write_text(_FAST_CLOCK)
        self._env = {
            "HPO_LOGICAL_GPUS": "1",
            "HOME": str(folder),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")])),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self.offer({"CPU": 1}, nodes=0)
        env = self._env | {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        env |= {"RAY_enable_autoscaler_v2": str(version - 1), "RAY_CLOUD_INSTANCE_ID": _PROVIDER["head_node_id"]}
        options = ["--head", "--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={folder}/config"]
        self._head = self.enter_context(Server(_ray_start(*options, f"--temp-dir={folder}"), folder / "head.log", env))
        self._head.wait_until(lambda: "Ray runtime started" in self._head.log.read_text())

    def offer(self, resources, *, nodes):
        """Sets what the autoscaler may launch. It reads this again in each round."""
        worker = {"resources": resources | {"object_store_memory": _STORE_BYTES}, "max_workers": nodes}
        kinds = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}, "worker": worker}
        config = {
            "cluster_name": "test",
            "provider": _PROVIDER,
            "available_node_types": {
                name: kind | {"node_config": {}, "min_workers": 0} for name, kind in kinds.items()
            },
            "head_node_type": "ray.head.default",
            "max_workers": nodes,
            "idle_timeout_minutes": 0.1,
            **{key: {} for key in ("auth", "docker", "file_mounts")},
            **{f"{kind}_commands": [] for kind in ("initialization", "setup", "head_setup", "worker_setup")},
            **{key: [] for key in ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")},
        }
        (self.folder / "next").write_text(json.dumps(config))
        (self.folder / "next").replace(self.folder / "config")

    def launched_nodes(self):
        raylets = 0
        for process in psutil.Process(self._head.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                raylets += process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
        return raylets - 1

    def join_by_hand(self, ip, *, hidden):
        """Adds a node with two cores, which finds the `hidden` folder empty."""
        wrapper = [program("unshare"), "--mount", "sh", "-c", f"mount -t tmpfs none '{hidden}' && exec \"$@\"", "sh"]
        command = _ray_start(f"--address={ADDRESS}", "--num-cpus=2", f"--node-ip-address={ip}")
        env = self._env | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        return Server([*wrapper, *command], self.folder / f"{ip}.log", env)

    def measure_hardware(self, home):
        """Starts the starter's measurement, whose result goes to its `log`."""
        return Server([sys.executable, "-c", _MEASURER, ADDRESS], home / "measured", self._env)

    def run(self, sweep, home, *, gpu_patience):
        """Starts a driver without MLflow, whose output goes to its `log`."""
        file = write_sweep(home / "sweep.yaml", sweep)
        return Server([sys.executable, "-c", _DRIVER, file, home, ADDRESS, gpu_patience], home / "log", self._env)


def _ray_start(*options):
    shared = [f"--object-store-memory={_STORE_BYTES}", "--min-worker-port=0", "--max-worker-port=0"]
    return ["ray", "start", "--block", "--dashboard-agent-listen-port=0", *shared, *options]
