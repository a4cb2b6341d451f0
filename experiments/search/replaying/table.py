"""A table of recorded learning curves, and the one way in which a proposal becomes a row of it."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from hpo.core.errors import InputError

_LISTED_UP_TO = 12
"""A numeric column with no more distinct values than this was drawn from a list."""
_STEP = re.compile(r"(acc|loss)_(\d+)")
_SECONDS = "seconds_per_epoch"


@dataclass(frozen=True)
class Column:
    """A hyperparameter. Its codes are 0 to `levels` - 1, or else quantiles from 0 to 1."""

    name: str
    levels: int | None
    ordered: bool


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[Column, ...]
    codes: np.ndarray
    """(row, column)"""
    losses: np.ndarray
    """(row, step). Lower is better; NaN from the step at which a run broke."""
    costs: np.ndarray
    """Of one step of each row, in average full trainings."""

    @property
    def steps(self) -> int:
        return int(self.losses.shape[1])

    @cached_property
    def bests(self) -> np.ndarray:
        return np.nan_to_num(self.losses, nan=np.inf).min(axis=1)

    def target(self, top: float) -> float:
        """The loss that the best `top` of the rows reach."""
        return float(np.sort(self.bests)[int(np.ceil(top * len(self.bests) - 1e-9)) - 1])


class Pool:
    """Hands out each row once: the one nearest to the proposal, with every column scaled to the same width."""

    def __init__(self, table: Table) -> None:
        self._codes = table.codes
        self._widths = np.array([column.levels - 1 if column.levels else 1 for column in table.columns])
        self._unordered = np.array([not column.ordered for column in table.columns])
        self.unused = np.arange(len(table.codes))

    def take(self, proposal: list[float]) -> int:
        gaps = (self._codes[self.unused] - proposal) / self._widths
        gaps[:, self._unordered] = gaps[:, self._unordered] != 0
        nearest = int(np.square(gaps).sum(axis=1).argmin())
        row, self.unused = int(self.unused[nearest]), np.delete(self.unused, nearest)
        return row


def read_table(path: Path, steps: int) -> Table:
    """Curves longer than `steps` are thinned to that many."""
    try:
        frame = pd.read_csv(path).rename(columns=lambda name: name.strip().lower())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a CSV file: {error}") from None
    curve = sorted((name for name in frame if _STEP.fullmatch(name)), key=lambda name: int(name.split("_")[1]))
    if len(curve) < 2:
        raise InputError(f"{path} has no learning curves. They go in comma-separated columns acc_1.. or loss_1...")
    values = frame[curve].apply(pd.to_numeric, errors="coerce").replace([np.inf, -np.inf], np.nan)
    # A run that left one point failed for a reason that is not in the table. One that left none diverged.
    kept = (values.count(axis=1) != 1) & frame.notna().any(axis=1)
    frame, values = frame[kept], values[kept].ffill(axis=1, limit_area="inside").bfill(axis=1)
    thinned = np.unique(np.ceil(np.linspace(0, len(curve), min(steps, len(curve)) + 1)[1:] - 1e-9).astype(int) - 1)
    losses = values.to_numpy(float)[:, thinned] * (-1 if curve[0].startswith("acc") else 1)

    searched = [name for name in frame if name not in (*curve, _SECONDS) and frame[name].nunique(dropna=False) > 1]
    if not searched or not np.isfinite(losses).any():
        raise InputError(f"{path} has nothing to search. It needs rows with curves and differing hyperparameters.")
    columns, codes = zip(*(_encode(frame[name]) for name in searched), strict=True)
    seconds = frame[_SECONDS] if _SECONDS in frame and frame[_SECONDS].count() else pd.Series(1.0, frame.index)
    costs = seconds.fillna(seconds.median()).to_numpy(float)
    return Table(path.name.split(".")[0], columns, np.column_stack(codes), losses, costs / costs.mean() / len(thinned))


def _encode(values: pd.Series) -> tuple[Column, np.ndarray]:
    """Quantiles give each column the scale that it was drawn on, be that linear, logarithmic or another."""
    name, numeric = str(values.name), pd.api.types.is_numeric_dtype(values)
    if numeric and values.nunique() > _LISTED_UP_TO:
        ranks = values.rank(na_option="top").to_numpy()
        return Column(name, None, ordered=True), (ranks - ranks.min()) / np.ptp(ranks)
    codes, levels = pd.factorize(values, sort=True, use_na_sentinel=False)
    return Column(name, len(levels), ordered=numeric and len(levels) > 2), codes.astype(float)
