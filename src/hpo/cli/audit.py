"""What `audit` prints."""

import json
import sys
from collections import Counter

from hpo.core.formatting import printable
from hpo.display.output import echo, print_csv
from hpo.display.tables import console, table
from hpo.workflows.audit import COLUMNS, Audit

_PROBLEMS = {
    "label": "may have the wrong label",
    "outlier": "are blank, or unlike all others",
    "conflict": "have a copy under another label",
    "duplicate": "have a copy under the same label",
}
_ROWS = 10


def print_audit(audit: Audit, form: str) -> None:
    if form == "json":
        print(json.dumps(audit.suspects, indent=2))
    elif form == "csv":
        print_csv(audit.suspects, COLUMNS)
    else:
        _print_summary(audit)
    echo(f"Pictures: {audit.page}", file=None if form == "table" else sys.stderr)


def _print_summary(audit: Audit) -> None:
    out, counts = console(), Counter(suspect["problem"] for suspect in audit.suspects)
    out.print(f"Of {audit.images:,} images:", style="bold")
    out.print(*(f"{counts[problem]:>7,} {meaning}" for problem, meaning in _PROBLEMS.items()), "", sep="\n")
    if not audit.suspects:
        return
    names = ("problem", "label", "suggestion", "path")
    worst = table("score", *names, text=names)
    worst.columns[-1].no_wrap, worst.columns[-1].overflow = False, "fold"
    for suspect in audit.suspects[:_ROWS]:
        worst.add_row(f"{suspect['score']:.2f}", *(printable(suspect[name]) for name in names))
    out.print(worst)
    out.print("\n--csv lists them all. Correct its labels for data.relabel, or keep some rows for data.leave_out.")
