"""Runs a script as Python would, and takes over Optuna, Ray and Tune at the moment when it imports them."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from hpo.core.errors import HpoError
from hpo.engine.interface import NO_USAGE_STATS
from hpo.script.script import Refused, Script

_TAKEOVERS = {"optuna": "hpo.script.studies", "ray": "hpo.script.ray_start", "ray.tune": "hpo.script.tune_runs"}
"""For each library, the module whose `take_over` is called once the script has imported it."""


def run_script(script: Script) -> int:
    """Returns the script's exit code."""
    with script.running(), ExitStack() as cleanup:
        for name, value in {**NO_USAGE_STATS, "MLFLOW_DISABLE_TELEMETRY": "true"}.items():
            os.environ.setdefault(name, value)
        if script.settings.resources.gpus_per_trial == 0:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        _restore_pythons_signals()
        hooks = _ImportHooks(lambda library: import_module(_TAKEOVERS[library]).take_over(script, cleanup))
        sys.meta_path.insert(0, hooks)
        try:
            code = _run_as_main(script)
        except Refused as refusal:
            raise refusal.error from None
        except KeyboardInterrupt:
            script.is_interrupted = True
            raise
    if not script.recorders and not code:
        script.reporter.warn(
            f"{script.path} reached none of study.optimize, Tuner.fit and tune.run, so there is no sweep. To tune a "
            f"script that trains once, write a sweep file with `command: python {script.path.name} ${{args}}`."
        )
    return code


def _run_as_main(script: Script) -> int:
    argv, file = sys.argv, str(script.path.absolute())
    sys.argv = [str(script.path), *script.arguments]
    sys.path[0 : not sys.flags.safe_path] = [str(script.path.resolve().parent)]
    try:
        code = compile(script.path.read_bytes(), file, "exec", dont_inherit=True)
        # It stays `__main__` to the end, as its threads, its exit handlers and pickle expect.
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = file
        exec(code, vars(main))
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            print(ending.code, file=sys.stderr)
        return ending.code or 0 if isinstance(ending.code, int | None) else 1
    except HpoError:
        raise
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return 1
    finally:
        sys.argv = argv
    return 0


def _restore_pythons_signals() -> None:
    """The script's child processes inherit these. Nothing is lost if a signal ends this one at once."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


class _ImportHooks:
    """A finder for `sys.meta_path`. Importing the libraries beforehand would miss the variables that a script sets."""

    def __init__(self, on_import: Callable[[str], None]) -> None:
        self._on_import, self._awaited = on_import, set(_TAKEOVERS)
        for name in [name for name in _TAKEOVERS if name in sys.modules]:  # As by a `sitecustomize`.
            on_import(name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        self._awaited.remove(name)
        try:
            spec = find_spec(name)
        finally:
            self._awaited.add(name)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_take_over(module: ModuleType) -> None:
                execute(module)
                self._on_import(name)

            loader.exec_module = execute_and_take_over
        return spec
