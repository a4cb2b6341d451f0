"""Decides what of a sweep the mirror may send."""

import io
from collections.abc import Mapping
from dataclasses import replace

from ruamel.yaml import YAML

from hpo.core.task import TaskOutputs
from hpo.core.trial import Trial
from hpo.results.sweep import Sweep
from hpo.storage.folder import REPORT, embedded_uri
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepRecord

WITHHELD = "Withheld, since tracking.send_pictures_and_paths is off."
_DATA_CHOICES = ("dataset", "resize", "duplicates", "levels")
"""The keys of `data` whose text is one of hpo's own words."""


class Outgoing:
    """A sweep as one MLflow store may see it. The mirror reads the ledger only through this.

    The embedded store sees everything, and so does any other if the sweep file says so. Otherwise, the fields that may
    hold a picture, a path or a group's name keep only their numbers: errors, `data`, a test's details, and user
    attributes. No text is searched for names, so a kind of name that nobody foresaw is withheld too.
    """

    def __init__(self, ledger: Ledger, uri: str) -> None:
        self._ledger = ledger
        self.folder, self.checkpoints = ledger.folder, ledger.checkpoints
        self.is_embedded = uri in ("", embedded_uri(ledger.folder.parent))
        self.is_whole = self.is_embedded or ledger.sweep.settings.tracking.send_pictures_and_paths

    @property
    def sweep(self) -> SweepRecord:
        sweep = self._ledger.sweep
        return sweep if self.is_whole else replace(sweep, error=sweep.error and WITHHELD)

    @property
    def trials(self) -> list[Trial]:
        return self._ledger.trials if self.is_whole else list(map(_without_text, self._ledger.trials))

    def sweep_file(self) -> str:
        settings = self._ledger.sweep.settings.resolved()
        if not self.is_whole:
            for key, value in settings.get("data", {}).items():
                if _has_text(value) and key not in _DATA_CHOICES:
                    settings["data"][key] = WITHHELD
        YAML().dump(settings, text := io.StringIO())
        return text.getvalue()

    def report(self, outputs: TaskOutputs) -> str:
        """The sweep's own report, or else one that is rendered from what may be sent."""
        if self.is_whole:
            return (self.folder / REPORT).read_text(encoding="utf-8")
        from hpo.results.report.page import render

        shown = Sweep(self.folder)
        snapshot = shown.snapshot
        snapshot.record, snapshot.trials = self.sweep, self.trials
        snapshot.ranking = snapshot.record.rank(snapshot.trials)
        return render(shown, outputs, names_folder=False).encode(errors="replace").decode()


def _without_text(trial: Trial) -> Trial:
    test, suggestions = trial.test, trial.suggestions
    if test:
        test = replace(test, details={name: value for name, value in test.details.items() if not _has_text(value)})
    if suggestions:
        noted = suggestions.user_attrs.items()
        numbers = {name: value if isinstance(value, int | float) else WITHHELD for name, value in noted}
        suggestions = replace(suggestions, user_attrs=numbers)
    return replace(trial, error=trial.error and WITHHELD, test=test, suggestions=suggestions)


def _has_text(value: object) -> bool:
    """Whether there is a string among the values of some JSON. A picture is one too, in base64."""
    if isinstance(value, Mapping):
        return any(map(_has_text, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_text, value))
    return isinstance(value, str)
