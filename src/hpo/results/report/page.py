"""Puts the report together."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from hpo.core.errors import InputError
from hpo.core.files import write_atomically
from hpo.core.formatting import count, duration, show
from hpo.results.report.advice import advise
from hpo.results.report.charts import Charts
from hpo.results.report.importance import effects
from hpo.results.report.standing import standings
from hpo.results.sweep import Sweep
from hpo.storage.folder import REPORT
from hpo.vision.report import class_scores, confusion_rows


def write_report(sweep: Sweep) -> Path:
    path = sweep.folder / REPORT
    try:
        write_atomically(path, render(sweep).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    return path


def render(sweep: Sweep) -> str:
    """The same ledger gives the same text, so that an unchanged report is not uploaded again."""
    record, ranking = sweep._record, sweep._ranking
    in_space = [trial for trial in ranking.leaderboard if trial.in_space]
    standing = standings(in_space, record.metric)
    importance = effects(in_space, standing, record.varied)
    test = ranking.winner and ranking.winner.test
    scores = class_scores(test, sweep.classes) if test else []

    templates = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"show": show, "quantity": count, "duration": duration}
    return templates.get_template("report.html").render(
        sweep=sweep,
        record=record,
        ranking=ranking,
        advice=advise(record, ranking, standing, importance),
        importance=importance,
        parameters=[effect.parameter for effect in importance] or record.varied,
        charts=Charts(record, ranking),
        test=test,
        scores=scores,
        confusion=confusion_rows(test, scores) if test else [],
        plotly=get_plotlyjs(),
    )
