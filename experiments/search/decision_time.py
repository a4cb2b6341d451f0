"""Processor time for the search to propose a trial, as a sweep grows, with and without a time budget.

    python -m experiments.search.decision_time TABLE

The table, in the format of replay.py, needs a row for each trial. The time covers all that the
search does for a free worker: evictions, rungs and the proposal.
"""

import argparse
import math
import time
from pathlib import Path
from statistics import fmean

from experiments.search.replaying.ours import Ours
from experiments.search.replaying.simulation import simulate
from experiments.search.replaying.table import read_table

WORKERS, WINDOW = 4, 40


class Timed(Ours):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.milliseconds = []

    def next_row(self, now):
        began, row = time.process_time(), super().next_row(now)
        if len(self.trials) > len(self.milliseconds):
            self.milliseconds.append(1000 * (time.process_time() - began))
        return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    table = read_table(parser.parse_args().table, 50)
    for label, limit in (("trials", None), ("time", 1e6)):
        search = Timed(table, 0, min(1000, len(table.costs)), workers=WORKERS, time=limit, search={})
        simulate(table, search, WORKERS, budget=math.inf)
        for count in (100, 300, 1000):
            if count <= len(search.milliseconds):
                window = search.milliseconds[count - WINDOW : count]
                print(f"budget.{label}, {count} trials: mean {fmean(window):.1f} ms, longest {max(window):.1f} ms")


if __name__ == "__main__":
    main()
