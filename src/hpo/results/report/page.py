"""Puts the report together."""

import html
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from hpo.core.errors import InputError
from hpo.core.formatting import count, duration, show, show_epochs, show_objective, show_score
from hpo.core.intervals import headline_metrics
from hpo.core.task import TaskOutputs
from hpo.core.tracebacks import cause_of, first_line
from hpo.core.trial import Trial
from hpo.results.headline import headline
from hpo.results.report.advice import advise
from hpo.results.report.charts import Charts
from hpo.results.report.importance import effects
from hpo.results.sweep import Sweep
from hpo.search.rungs import percentiles_of
from hpo.storage.files import write_atomically
from hpo.storage.folder import REPORT


def write_report(sweep: Sweep, outputs: TaskOutputs, next_in_seconds: float = 0) -> Path:
    path = sweep.folder / REPORT
    try:
        write_atomically(path, render(sweep, outputs, next_in_seconds).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    return path


def render(sweep: Sweep, outputs: TaskOutputs, next_in_seconds: float = 0, *, names_folder: bool = True) -> str:
    """Once a run has ended, the same ledger gives the same text, so that an unchanged report is not uploaded again.

    Until then, the page has the time of writing, and reloads itself when the next is due, `next_in_seconds` later.
    Without `names_folder`, its commands name the sweep and not its folder.
    """
    record, ranking = sweep.snapshot.record, sweep.snapshot.ranking
    in_space = [trial for trial in ranking.leaderboard if trial.in_space]
    percentiles = percentiles_of(in_space, record.metric)
    importance = effects(in_space, percentiles, record.varied)
    reason = sweep.snapshot.case_for_more_time()
    more_time = [f"More time would help: {reason}. Raise budget.time and run again."] if reason else []
    place = shlex.quote(str(sweep.folder) if names_folder else sweep.name)
    test = ranking.leader.test if ranking.leader else None
    parameters = [effect.parameter for effect in importance] or record.varied
    template = template_environment(__package__).get_template("report.html")
    return template.render(
        sweep=sweep,
        place=place,
        failures=_failures(ranking.leaderboard),
        test_metric=test and headline_metrics(test, record.metric.name)[0],
        record=record,
        ranking=ranking,
        has_sizes=any("num_parameters" in trial.measurements for trial in ranking.leaderboard),
        advice=[*more_time, *advise(record, ranking, percentiles, importance)],
        headline=headline(sweep.snapshot),
        importance=importance,
        warnings=sweep.snapshot.warnings_of(),
        kept=ranking.leader and record.metric.best_checkpoint(ranking.leader.history),
        charts=Charts(record, ranking, parameters),
        task_sections=outputs.report_sections(record.task, ranking.winner, place),
        written_at=datetime.now(UTC) if sweep.state == "running" else None,
        next_in_seconds=next_in_seconds,
        plotly=get_plotlyjs(),
    )


def _failures(trials: Sequence[Trial]) -> list[list[Trial]]:
    """The trials that have an error, by its cause. The commonest comes first."""
    by_cause = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: trial.number):
        if trial.error:
            by_cause[cause_of(trial.error)].append(trial)
    return sorted(by_cause.values(), key=len, reverse=True)


@cache
def template_environment(package: str) -> Environment:
    """Renders the files in a package's `templates` folder, which may include the report's. Every value is escaped."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(each, "templates") for each in (package, __package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"show": show, "score": show_score, "quantity": count, "duration": duration}
    templates.filters |= {"prose": _prose, "first_line": first_line}
    templates.globals |= {"fixed": _fixed, "show_epochs": show_epochs, "show_objective": show_objective}
    return templates


def _prose(text: str) -> Markup:
    """A message for the terminal as HTML: what it has in backticks becomes code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", html.escape(text)))


def _fixed(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"
