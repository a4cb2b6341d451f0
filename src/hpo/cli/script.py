"""`hpo run SCRIPT.py`. Standard output is the script's, so all that hpo says goes to standard error."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from hpo.display.tables import print_summary
from hpo.results.sweep import Sweep
from hpo.script.running import run_script
from hpo.script.script import Script
from hpo.sweep.reporter import ProgressReporter


def run_and_summarise(
    path: Path, arguments: Sequence[str], output: Path | None, overrides: Sequence[str], address: str | None
) -> int:
    """Returns the script's exit code."""
    terminal = sys.stderr  # The script may replace it.
    script = Script(path, arguments, output, overrides, address, ProgressReporter())
    code = run_script(script)
    with redirect_stdout(terminal):
        for recorder in script.recorders:
            print()
            print_summary(Sweep(recorder.folder))
    return code
