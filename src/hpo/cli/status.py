"""The `status` command, as a table, JSON or CSV."""

import csv
import io
import json
import sys
from pathlib import Path
from typing import Any

from hpo.cli.output import echo
from hpo.cli.remote import server_uri
from hpo.core.errors import InputError
from hpo.core.formatting import printable
from hpo.results.sweep import Sweep
from hpo.storage.folder import find_sweep, output_folder, sweep_folders


def print_status(folder: str | None, output: Path | None, form: str) -> None:
    if folder is None:
        _print_all(output_folder(output), form)
        return
    sweep = Sweep(find_sweep(folder, output))
    if form == "json":
        print(json.dumps(sweep._as_json()))
    elif form == "csv":
        print(to_csv(sweep._rows()), end="")
    else:
        from hpo.cli.tables import print_sweep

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
        print(json.dumps([sweep._as_json() for sweep in sweeps]))
    elif form == "csv":
        print(to_csv(rows), end="")
    elif rows:
        from hpo.cli.tables import print_rows

        print_rows(rows)
    else:
        echo(f"There is no sweep in {home}. Start one with `hpo run FILE`.")


def to_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if rows:
        writer.writerow(map(_as_text, rows[0]))
    writer.writerows(map(_as_text, row.values()) for row in rows)
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """Spreadsheets run a cell that starts with one of these signs, unless an apostrophe comes first."""
    value = printable(value, lines=True) if isinstance(value, str) and sys.stdout.isatty() else value
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
