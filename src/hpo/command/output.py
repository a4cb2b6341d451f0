"""Reads a program's results from the lines that it prints."""

import json
import re
from collections import Counter, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from hpo.config.settings import MetricSetting
from hpo.function.reports import BadMetricsError, flatten

_NUMBER = (
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?![\d.]*,)|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?)\b"
)
_IS = r"""['"]?[ \t]*[=:][ \t]*['"]?(?:(?:tensor|array|np\.float\d+)\(\[?)?"""
"""What stands between a name and its number, also where Python prints a dict or a tensor."""
_VALUE = rf"((?:{_NUMBER})(?:/(?:{_NUMBER}))?)"
_START = r"(?<![\w/.@-])"
_PAIR = re.compile(rf"{_START}(?:([A-Za-z]{{1,20}}) )?([A-Za-z_][\w/.@-]{{0,100}}){_IS}({_NUMBER})(?![\w:])")
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x08")
_LONGEST_LINE, _LINES_KEPT, _MOST_VALUES = 10_000, 20, 50


class OutputReader:
    """A result is complete at the line that gives the last of the sweep's metrics. Other numbers go along with it."""

    def __init__(self, metrics: Sequence[MetricSetting], parameters: Collection[str]) -> None:
        self._metrics, self._parameters = metrics, parameters
        self._patterns = {
            m.name: re.compile(m.pattern or rf"{_START}{re.escape(m.name)}{_IS}{_VALUE}") for m in metrics
        }
        self._values: dict[str, Any] = {}
        self._names: set[str] = set()
        self._qualifiers: dict[str, set[str]] = {metric.name: set() for metric in metrics if not metric.pattern}
        """The words that have stood before each metric's name, such as `train` and `val`."""
        self._unfinished = b""
        self._last_lines: deque[str] = deque(maxlen=_LINES_KEPT)

    @property
    def last_lines(self) -> str:
        return "\n".join(self._last_lines) or "It printed nothing."

    def read(self, output: bytes) -> list[dict[str, Any]]:
        """Takes the next piece of the output, which is empty at its end. Returns the results that it completes."""
        *lines, unfinished = (self._unfinished + (output or b"\n")).split(b"\n")
        self._unfinished = unfinished[-_LONGEST_LINE:]
        results = (self._read_line(_as_shown(line)) for line in lines)
        return [result for result in results if result]

    def missing_metric(self) -> str:
        """Why the output has given no result."""
        missing = next(metric for metric in self._metrics if metric.name not in self._values)
        if missing.pattern:
            return f"No line that it printed matches the pattern of '{missing.name}'."
        found = f" It printed: {', '.join(sorted(self._names))}." if self._names else ""
        return (
            f"It never printed the metric '{missing.name}'.{found} Have it print a line such as "
            f"`{missing.name}=0.5`, or give `metric.pattern`."
        )

    def warning(self) -> str | None:
        for name, words in self._qualifiers.items():
            if len(words) > 1:
                first, second, *_ = (f"`{word} {name}`" for word in sorted(words))
                return f"The program prints both {first} and {second}, and both count. To keep one, name it so."
        return None

    def _read_line(self, line: str) -> dict[str, Any] | None:
        if not line.strip():
            return None
        self._last_lines.append(line[:500])
        record = _json_in(line)
        numbers = record or self._pairs_in(line)
        for name, value in numbers.items():
            # Many programs print their arguments first.
            if name not in self._parameters and name not in self._patterns and len(self._values) < _MOST_VALUES:
                self._values[name] = value
        self._names |= numbers.keys() if len(self._names) < _MOST_VALUES else set()
        for metric in self._metrics:
            found = (
                record[metric.name] if metric.name in record and not metric.pattern else self._find(metric.name, line)
            )
            if found is not None:
                self._values[metric.name] = found
        if not self._patterns.keys() <= self._values.keys():
            return None
        result, self._values = self._values, {}
        return result

    def _pairs_in(self, line: str) -> dict[str, float]:
        """The word before a name belongs to it where it tells two apart, as in `Train Loss: 1 Val Loss: 2`."""
        pairs = _PAIR.findall(line)
        uses = Counter(name for _, name, _ in pairs)
        named = ((f"{word} {name}".strip(), name, _number(text)) for word, name, text in pairs)
        return {both if uses[name] > 1 or both in self._patterns else name: value for both, name, value in named}

    def _find(self, name: str, line: str) -> float | None:
        found = list(self._patterns[name].finditer(line))
        if not found:
            return None
        if len({each[1] for each in found}) > 1:
            raise BadMetricsError(
                f"This line has '{name}' twice. Give the metric a longer name, or a `pattern`:\n{line[:500]}"
            )
        if name in self._qualifiers:
            self._qualifiers[name] |= set(re.findall(r"(?<!\S)([A-Za-z]+) $", line[: found[0].start()][-100:]))
        try:
            return _number(found[0][1])
        except (ValueError, AttributeError, ZeroDivisionError):
            raise BadMetricsError(f"'{name}' is {found[0][1]!r} in this line, and no number:\n{line[:500]}") from None


def _as_shown(line: bytes) -> str:
    """What a terminal would leave of the line: no colours, and only the last state of a progress bar."""
    text = _ESCAPE.sub("", line.decode(errors="replace"))
    return next((part for part in reversed(text.split("\r")) if part.strip()), "")[-_LONGEST_LINE:]


def _json_in(line: str) -> dict[str, float]:
    """The numbers of the JSON object with which the line ends, if it does."""
    with suppress(ValueError, RecursionError):
        values = flatten(json.loads(line[line.index("{") :]))
        return {name: value for name, value in values if type(value) in (int, float)}
    return {}


def _number(text: str) -> float:
    """Also reads `9,817/10,000`."""
    numerator, slash, denominator = text.replace(",", "").partition("/")
    return float(numerator) / (float(denominator) if slash else 1)
