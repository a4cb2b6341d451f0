"""The `status` command, as a table, JSON or CSV."""

import json
import sys
from pathlib import Path

from hpo.cli.remote import server_uri
from hpo.core.errors import InputError
from hpo.display.output import echo, print_csv
from hpo.results.sweep import Sweep
from hpo.storage.folder import find_sweep, output_folder, sweep_folders


def print_status(folder: str | None, output: Path | None, form: str) -> None:
    if folder is None:
        _print_all(output_folder(output), form)
        return
    sweep = Sweep(find_sweep(folder, output))
    if form == "json":
        print(json.dumps(sweep.to_json()))
    elif form == "csv":
        print_csv(sweep.to_rows())
    else:
        from hpo.display.tables import print_sweep

        print_sweep(sweep)
        if uri := server_uri(sweep):
            echo(f"MLflow      {uri} at {sweep.tracking_uri}")


def _print_all(home: Path, form: str) -> None:
    sweeps = []
    for folder in sweep_folders(home):
        try:
            sweeps.append(Sweep(folder))
        except InputError as error:
            echo(f"warning: {error}", file=sys.stderr)
    rows = [
        {
            "name": sweep.name,
            "state": sweep.state,
            "trials": len(sweep.trials),
            "metric": sweep.metric,
            "best": sweep.best and sweep.best.value,
            "test_accuracy": sweep.best and sweep.best.test_accuracy,
        }
        for sweep in sweeps
    ]
    if form == "json":
        print(json.dumps([sweep.to_json() for sweep in sweeps]))
    elif form == "csv":
        print_csv(rows)
    elif rows:
        from hpo.display.tables import print_rows

        print_rows(rows)
    else:
        echo(f"There is no sweep in {home}. Start one with `hpo run FILE`.")
