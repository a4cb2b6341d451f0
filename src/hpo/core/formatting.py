"""Values and quantities as people read them."""

import math
import re
from collections.abc import Mapping
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udc9f]")
"""What a terminal would act on: control characters, line separators, changes of direction, and such bytes in a path."""


def printable(text: str, *, lines: bool = False) -> str:
    """The text with control characters written as escapes. With `lines`, its line breaks and tabs stay."""
    return _CONTROLS.sub(lambda found: found[0] if lines and found[0] in "\n\t" else ascii(found[0])[1:-1], text)


def abridged(text: str, length: int = 4000) -> str:
    """A text that is longer than `length`, such as an error's, without its middle."""
    if len(text) <= length:
        return text
    return f"{text[: length * 3 // 4]} [... {len(text) - length:,} characters left out ...] {text[-(length // 4) :]}"


def show(value: Any) -> str:
    """A value as a person would type it in a sweep file, with three significant digits."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.3g}"
    return "null" if value is None else str(value)


def show_config(config: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={show(value)}" for name, value in config.items())


def count(number: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= 0.9995 * size:
            return f"{number / size:.3g}{letter}"
    return f"{number:.3g}"


def show_objective(name: str, value: float | None) -> str:
    """A count of parameters or FLOPs in short, and any other value with the digits that tell trials apart."""
    return "" if value is None else count(value) if name in ("num_parameters", "flops") else f"{value:,.6g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02d}m"
    return f"{minutes}m {seconds:02d}s" if minutes else f"{seconds}s"


def show_score(value: float | None) -> str:
    """A metric's value with four decimals, or with four significant digits where decimals would not suit."""
    if value is None:
        return ""
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def show_epochs(done: float, full: float) -> str:
    """`3/9`, or just `3` for a trial with no fixed length."""
    return (f"{done:.1g}" if done < 0.01 else f"{round(done, 2):g}") + (f"/{full:g}" if math.isfinite(full) else "")
