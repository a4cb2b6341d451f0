"""Takes over `ray.init`: a script's Ray is a private one that contacts nobody, or the cluster of `--address`."""

import os
from contextlib import ExitStack
from functools import wraps
from typing import Any

import ray

from hpo.engine.cluster import joining, private_ray, scratch_for
from hpo.script.script import Script, refusing
from hpo.user_code.source_code import top_level_module

_OF_A_NEW_RAY = ("num_cpus", "num_gpus", "resources", "object_store_memory", "_temp_dir", "_system_config", "labels")


def take_over(script: Script, cleanup: ExitStack) -> None:
    init, shutdown, started = ray.init, ray.shutdown, cleanup.enter_context(ExitStack())
    is_ours = False
    """Whether hpo's own code is calling."""

    @wraps(init)
    def start(address: str | None = None, **options: Any) -> Any:
        nonlocal is_ours
        own_address = address or os.environ.get("RAY_ADDRESS") or "local"
        if is_ours or ray.is_initialized() or (own_address != "local" and script.address is None):
            return init(address, **options)
        options = {"configure_logging": True} | {name: value for name, value in options.items() if value is not None}
        is_ours = True
        try:
            with refusing():
                scratch = started.enter_context(scratch_for(script.folder))
                if script.address is None:
                    return started.enter_context(private_ray(scratch, script.reporter.warn, options))
                if unused := [name for name in _OF_A_NEW_RAY if options.pop(name, None) is not None]:
                    script.reporter.warn(f"The script joins the cluster, so ray.init's {unused[0]} has no effect.")
                script.code.write_to(scratch)
                imported = {top_level_module(file): file.partition("/")[0] for file in script.code.files}
                modules = [str(scratch / entry) for entry in imported.values() if entry != script.code.main]
                environment = dict(options.get("runtime_env") or {})
                if modules:
                    environment["py_modules"] = [*environment.get("py_modules", ()), *modules]
                return started.enter_context(joining(script.address, **options | {"runtime_env": environment}))
        finally:
            is_ours = False

    @wraps(shutdown)
    def stop(*arguments: Any, **keywords: Any) -> None:
        nonlocal is_ours
        if not is_ours:
            is_ours = True
            try:
                started.close()
            finally:
                is_ours = False
        shutdown(*arguments, **keywords)

    ray.init, ray.shutdown = start, stop
    cleanup.callback(lambda: ray.is_initialized() and stop())
