"""The engine's uses of Ray's internals. Check these and `trainables` before the bound on Ray's version is raised."""

import json
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, services, utils
from ray._private.node import Node
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from hpo.host.cores import usable_cores
from hpo.host.environment import environment


def detect_resources() -> dict[str, float]:
    """The resources that Ray would find on this machine, without starting it."""
    spec = ResourceAndLabelSpec(num_cpus=usable_cores())
    return dict(spec.resolve(is_head=True, node_ip_address="127.0.0.1").to_resource_dict())


def reload_auth_token() -> None:
    """Makes Ray read its token from the environment again. It otherwise keeps the first one for the whole process."""
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Keeps a Ray that this process starts on 127.0.0.1. Ray reads the variable for that only when it is imported."""
    with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def dashboard_started_with(variables: Mapping[str, str]) -> Iterator[None]:
    """Adds to the environment of the dashboard's process, if a script asks for a dashboard.

    Otherwise that process is not started. Ray would start it all the same, for its usage statistics.
    """

    def start(include_dashboard: bool | None, *arguments: Any, **options: Any) -> Any:
        if include_dashboard is False:
            return "", None
        with environment(variables):
            return start_api_server(include_dashboard, *arguments, **options)

    start_api_server = services.start_api_server
    with patch.object(services, "start_api_server", start):
        yield


def start_local_ray(temp_dir: Path, seconds: float, options: Mapping[str, Any]) -> Any:
    """Waits this long for Ray's processes. Ray itself gives each 20 to 30 s, whatever the machine's load.

    `options` go to `ray.init`, and its result is returned.
    """
    find_node: Callable[..., Any] = services.get_node
    give_up_at = time.monotonic() + seconds

    def wait_for_node(*arguments: Any) -> Any:
        while time.monotonic() < give_up_at and _is_running("raylet"):
            with suppress(RuntimeError):
                return find_node(*arguments)
            time.sleep(0.1)
        raise TimeoutError("its raylet " + ("did not come up in time" if _is_running("raylet") else "died"))

    # Each of the tries to reach Ray's GCS server takes about a second.
    with (
        patch.object(services, "get_node", wait_for_node),
        patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", int(seconds)),
        nullcontext() if options.get("include_dashboard", False) is not False else _minimal_agent(),
        patch.object(Node, "start_monitor", lambda node: None),  # The autoscaler, which one machine does not need.
    ):
        defaults = {
            "num_cpus": usable_cores(),  # Ray's own count ignores CPU affinity, and all cgroups but the root.
            "include_dashboard": False,
            "configure_logging": False,
            "_temp_dir": str(temp_dir),
            "_skip_env_hook": True,  # Under `uv run`, the hook uploads the working directory.
        }
        return ray.init("local", **{**defaults, **options})


def _minimal_agent() -> AbstractContextManager[Any]:
    """Starts Ray's agent as if `ray[default]` were not installed, and so without the dashboard's statistics."""
    return patch.object(utils, "get_dashboard_dependency_error", ImportError)


def shut_down_ray(kill_processes: Callable[[], None]) -> None:
    """Disconnects from a local Ray, and calls `kill_processes` where Ray would ask each to end, and wait for it."""
    with patch.object(Node, "kill_all_processes", lambda *_, **__: kill_processes()):
        ray.shutdown()
    kill_processes()  # After a failed start, Ray has no node to stop.


def _is_running(child_name: str) -> bool:
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.name() == child_name and child.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


@dataclass(frozen=True)
class AutoscalerStatus:
    is_present: bool
    is_launching: bool


def autoscaler_status() -> AutoscalerStatus:
    """What `ray status` knows. A cluster that was started by hand has an autoscaler too, but one that only looks on."""
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2(fetch_from_server=True):
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        is_managed = any(node.instance_id for node in (*status.active_nodes, *status.idle_nodes))
        return AutoscalerStatus(is_managed, bool(status.pending_launches or status.pending_nodes))
    report = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}").get("autoscaler_report", {})
    is_managed = any(not re.fullmatch("node_[0-9a-f]{56}", kind) for kind in report.get("active_nodes", ()))
    return AutoscalerStatus(is_managed, bool(report.get("pending_launches") or report.get("pending_nodes")))


@contextmanager
def actors_kept_off(node_ids: Collection[str]) -> Iterator[None]:
    """Keeps Tune's new actors off these nodes, to which more may be added meanwhile.

    Tune's own way, a changed resource request, would make it replace every actor that it has.
    """
    from ray.air.execution.resources.request import ResourceRequest

    def place(request: ResourceRequest) -> Any:
        selectors = [{"ray.io/node-id": f"!in({','.join(node_ids)})"}] if node_ids else None
        return ray.util.placement_group(request.bundles, bundle_label_selector=selectors)

    with patch.object(ResourceRequest, "to_placement_group", place):
        yield


@contextmanager
def actors_started_with(variables: Mapping[str, str]) -> Iterator[None]:
    """Adds to the environment with which the processes of Tune's actors start, on any node."""
    from ray.tune.execution import class_cache

    with patch.dict(class_cache.DEFAULT_ENV_VARS, variables):
        yield


def actor_killer(tune_controller: Any) -> Callable[[], None]:
    """A function that kills all of Tune's actors, given the controller that Tune passes to a scheduler."""
    kill: Callable[[], None] = tune_controller._tune_controller._actor_manager.cleanup
    return kill


def actor_of(tune_trial: Any) -> Any:
    """The handle of the actor that is running a Tune trial, or None while the trial waits for one."""
    return tune_trial.temporary_state.ray_actor


def error_of(tune_trial: Any) -> str:
    """The text of a Tune trial's error. `get_error` looks for it in Tune's storage, which has it only much later."""
    path = tune_trial.error_file
    return Path(path).read_text(errors="replace").partition("\n")[2] if path else ""


@contextmanager
def ray_init_replaced(replacement: Callable[..., None]) -> Iterator[None]:
    """Calls `replacement` wherever Ray would start, be that through `ray.init`, `Tuner.fit` or `ray.put`."""
    with patch.object(ray, "init", replacement):
        yield
