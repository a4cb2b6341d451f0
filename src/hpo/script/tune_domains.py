"""The values that each parameter of a Tune script may take, for the report and for `hpo add`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ray.tune.search.variant_generator import parse_spec_vars

from hpo.config.domains import Range
from hpo.config.tune_spaces import entry_of
from hpo.core.hashing import digest
from hpo.function.reports import label_of


class Domains:
    """A range is taken from the script's space. Any other parameter gets the values that its trials have had."""

    def __init__(self) -> None:
        self._declared: dict[str, dict[str, Any]] = {}
        self.digests: dict[str, str] = {}
        """Of each entry of the space."""
        self._seen: dict[str, dict[Any, None]] = {}

    def read_space(self, space: dict[str, Any]) -> None:
        constants, drawn, gridded = parse_spec_vars(space)
        self.digests = {"/".join(map(str, path)): digest(label_of(value)) for path, value in constants}
        for path, distribution in (*drawn, *gridded):
            with suppress(ValueError):
                entry, name = entry_of(distribution), "/".join(map(str, path))
                self.digests[name] = digest(label_of(entry))
                if "min" in entry:
                    is_whole = entry.get("type") == "int"
                    step = entry.get("q", 1 if is_whole else None)
                    self._declared[name] = asdict(Range(entry["min"], entry["max"], "log" in entry, step, is_whole))
                elif all(label_of(value) is value for value in entry["values"]):
                    self._declared[name] = entry

    def of(self, params: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """The domains of the parameters that vary, as the ledger stores them."""
        domains = {}
        for name, value in params.items():
            seen = self._seen.setdefault(name, {})
            seen[label_of(value)] = None
            if name in self._declared:
                domains[name] = self._declared[name]
            elif len(seen) > 1 and all(type(each) is float for each in seen):
                domains[name] = asdict(Range(min(seen), max(seen)))
            elif len(seen) > 1:
                domains[name] = {"values": list(seen)}
        return domains
