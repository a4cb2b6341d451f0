"""Values and quantities as people read them."""

from collections.abc import Mapping
from typing import Any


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
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{letter}"
    return f"{number:.3g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02d}m"
    return f"{minutes}m {seconds:02d}s" if minutes else f"{seconds}s"
