"""What `compare` prints."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from hpo.core.formatting import printable, show_score
from hpo.display.tables import console, table
from hpo.inference.comparison import Comparison

_LISTED_IMAGES = 20


def print_comparison(found: Comparison, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return

    def cells(scores: Mapping[str, Any]) -> list[str]:
        interval = "{:+.3f} to {:+.3f}".format(*scores["interval"])
        return [show_score(scores["old"]), show_score(scores["new"]), f"{scores['difference']:+.4f}", interval]

    out, scores = console(), table("", "images", "OLD", "NEW", "difference", "95% interval", text=[""])
    scores.add_row("accuracy", f"{found.images:,}", *cells(vars(found)))
    scores.add_row("balanced_accuracy", f"{found.images:,}", *cells(found.balanced_accuracy), end_section=True)
    for name, recall in found.classes.items():
        scores.add_row(f"recall of {printable(name)}", f"{recall['images']:,}", *cells(recall))
    out.print(f"{found.images:,} images that neither model has seen\n", style="bold")
    out.print(scores)
    if found.disagreements:
        differing = table("label", "OLD", "NEW", "path", text=["label", "OLD", "NEW", "path"])
        differing.columns[-1].no_wrap, differing.columns[-1].overflow = False, "fold"
        for image in found.disagreements[:_LISTED_IMAGES]:
            differing.add_row(*(printable(image[key]) for key in ("label", "old", "new", "path")))
        more = " These are the first, and --json lists all." if len(found.disagreements) > _LISTED_IMAGES else ""
        out.print(f"\nThey differ on {len(found.disagreements):,} image(s).{more}", differing, sep="\n")
    out.print(f"\n{found.verdict}", style="bold", soft_wrap=True)
