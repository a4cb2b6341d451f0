"""Replays the product's search, and what a script on Ray Tune would do, over recorded learning curves.

    python -m experiments.search.replay TABLE... [--json] [--seeds N]

A table is a CSV file, which may be compressed, with a row for each configuration: its hyperparameters,
`seconds_per_epoch` if known, and its curve in the columns acc_1, acc_2... or loss_1, loss_2...
README.md here has the method.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from experiments.search.replaying.contest import PEERS, Rules, run_ours, run_peer
from experiments.search.replaying.summary import print_summary, summarise
from experiments.search.replaying.table import read_table
from hpo.config.settings import SAMPLERS
from hpo.core.errors import InputError


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("tables", metavar="TABLE", type=Path, nargs="+")
    add("--json", action="store_true", help="print the figures as JSON")
    add("--seeds", type=int, default=20, help="for each table and number of workers (20)")
    add("--workers", type=int, action="append", help="may be repeated (1 and 4)")
    add("--epochs", type=int, default=50, help="thin longer curves to this many (50)")
    add("--top", type=float, default=0.02, help="the share of a table that counts as the target (0.02)")
    add("--trials", type=int, help="give each run this many trials, and judge its winner")
    add("--budget", type=float, help="give each run the time of this many trainings, and judge its winner")
    add("--sampler", default="auto", choices=[name for name in SAMPLERS if name != "grid"], help="ours")
    add("--early-stopping", default="auto", choices=("auto", "asha", "none"), help="ours")
    add("--warm-start", metavar="TABLE", type=Path, help="ours first learns from a sweep of this table")
    add("--cache", metavar="FOLDER", type=Path, help="keep the peers' results here")
    arguments = parser.parse_args()
    arguments.workers = arguments.workers or [1, 4]
    for name in ("seeds", "workers", "epochs", "top", "trials", "budget"):
        if (value := getattr(arguments, name)) is not None and not np.min(value) > 0:
            parser.error(f"--{name} must be above 0.")
    if arguments.top > 1:
        parser.error("--top is a share of the table. For 2%, write 0.02.")
    return arguments


def main():
    arguments = parse_arguments()
    tables = [read_table(path, arguments.epochs) for path in arguments.tables]
    earlier = arguments.warm_start and read_table(arguments.warm_start, arguments.epochs)
    rules = Rules(arguments.top, arguments.trials, arguments.budget)
    search = {"sampler": arguments.sampler, "early_stopping": arguments.early_stopping}

    def run(method, table, seed, workers):
        if method == "ours":
            return run_ours(table, rules, seed, workers, search, earlier)
        return run_peer(method, table, rules, seed, workers, arguments.cache)

    results = {method: [] for method in (*PEERS, "ours")}
    for table in tables:
        print(f"{table.name}: {len(table.costs)} rows of {table.steps} epochs", file=sys.stderr)
        for method, runs in results.items():
            runs.append([[run(method, table, s, w) for s in range(arguments.seeds)] for w in arguments.workers])
    arrays = {method: np.array(runs) for method, runs in results.items()}
    summary = summarise(arrays, [table.name for table in tables], arguments.workers, to_target=rules.to_target)
    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
