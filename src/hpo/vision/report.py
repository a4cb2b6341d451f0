"""The report's sections on the winning classifier, and the page of an audit."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from hpo.core.intervals import score_intervals
from hpo.core.trial import Trial
from hpo.inference.scores import class_scores, confusion_rows
from hpo.results.report.page import template_environment


def render_sections(classes: Sequence[str], winner: Trial | None, place: str) -> str:
    """The winner's worst mistakes, its confusion matrix, its scores, its calibration, and any suspect images."""
    if winner is None or winner.test is None:
        return ""
    scores, details = class_scores(winner.test, classes), winner.test.details
    calibration = details.get("calibration")
    template = template_environment(__package__).get_template("winner.html")
    return template.render(
        number=winner.number,
        place=place,
        test=winner.test,
        classes=classes,
        scores=scores,
        intervals=score_intervals(winner.test),
        thresholds=details.get("thresholds"),
        confusion=confusion_rows(winner.test, scores) if "confusion" in details else None,
        calibration=calibration,
        reliability=calibration and _reliability_chart(calibration["bins"]),
        trade_offs="trade_offs" in details and _trade_off_charts(details["trade_offs"], classes),
        audit=details.get("audit"),
    )


def render_audit(name: str, description: str, audit: Mapping[str, Any], warnings: Sequence[str], arguments: str) -> str:
    """`arguments` are those of the command that has made the audit."""
    template = template_environment(__package__).get_template("audit.html")
    return template.render(name=name, description=description, audit=audit, warnings=warnings, arguments=arguments)


def _trade_off_charts(curves: Mapping[str, Any], classes: Sequence[str]) -> dict[str, Any]:
    def chart(lines: list[dict[str, Any]], x_title: str, y_title: str) -> dict[str, Any]:
        axes = {"xaxis": x_title, "yaxis": y_title}
        layout = {axis: {"title": {"text": title}, "tickformat": ".1~%"} for axis, title in axes.items()}
        data = [{"mode": "lines+markers", "marker": {"size": 4}, **line} for line in lines]
        return {"data": data, "layout": {**layout, "showlegend": len(lines) > 1}}

    by_class = [
        {"x": each["x"], "y": each["y"], "name": escape(classes[each["label"]], False)} for each in curves["recall"]
    ]
    return {
        "recall": chart(by_class, "recall of the class", "false alarms among other images"),
        "unsure": chart([dict(curves["unsure"])], "share marked as unsure", "accuracy on the rest"),
    }


def _reliability_chart(bins: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    most = max(each["predictions"] for each in bins)
    diagonal = {"x": [0, 1], "y": [0, 1], "mode": "lines", "line": {"color": "#a9b6cf", "dash": "dot"}}
    dots = {
        "x": [each["probability"] for each in bins],
        "y": [each["accuracy"] for each in bins],
        "hovertext": [f"{each['accuracy']:.1%} of {each['predictions']:,} predictions are right" for each in bins],
        "mode": "markers",
        "marker": {"color": "#e8590c", "size": [5 + 19 * (each["predictions"] / most) ** 0.5 for each in bins]},
    }
    axis = {"range": [-0.04, 1.06], "tickformat": ".0%"}
    return {
        "data": [{**diagonal, "hoverinfo": "skip"}, {**dots, "hoverinfo": "text"}],
        "layout": {
            "xaxis": {**axis, "title": {"text": "probability of the prediction"}},
            "yaxis": {**axis, "title": {"text": "accuracy"}},
        },
    }
