"""Geometric means over runs, with 95% intervals from resampling the seeds."""

import numpy as np

from experiments.search.replaying.contest import STOCK

_RESAMPLES = 2000


def summarise(results: dict[str, np.ndarray], tables: list[str], workers: list[int], *, to_target: bool) -> dict:
    """Each method's results are (table, workers, seed, compute and share ahead)."""
    logs = {method: np.log(runs[..., 0]) for method, runs in results.items()}
    stock = min(STOCK, key=lambda method: logs[method].mean())
    ours = logs["ours"]
    better = np.array([min((logs[method][index] for method in STOCK), key=np.mean) for index in range(len(tables))])
    ratios = {"stock": logs[stock] - ours, "better_stock": better - ours, "random": logs["random"] - ours}

    def figures(rows: slice) -> dict:
        found = {"compute": {method: _estimate(each[rows]) for method, each in logs.items()}}
        if not to_target:
            return found | {"share_ahead": {method: runs[rows, ..., 1].mean() for method, runs in results.items()}}
        return found | {"speedup": {peer: _estimate(each[rows]) for peer, each in ratios.items()}}

    summary = {
        "stock": stock,
        "seeds": ours.shape[2],
        "all": figures(slice(None)),
        "tables": {name: figures(slice(index, index + 1)) for index, name in enumerate(tables)},
    }
    if to_target:
        summary["speedup_over_stock"] = summary["all"]["speedup"]["stock"]["mean"]
        summary["speedup_by_workers"] = {n: _estimate(ratios["stock"][:, [i]]) for i, n in enumerate(workers)}
    return summary


def print_summary(summary: dict) -> None:
    rows = {**summary["tables"], "all": summary["all"]}
    titles = {
        "compute": "Compute, in average full trainings",
        "speedup": f"Our speed-up; stock is {summary['stock']}",
        "share_ahead": "Share of the table that is better than the winner",
    }
    width = max(map(len, rows))
    for key, columns in summary["all"].items():
        print(f"\n{titles[key]}\n{'':{width}}" + "".join(f"{column:>22}" for column in columns))
        for name, row in rows.items():
            print(f"{name:{width}}" + "".join(f"{_show(figure):>22}" for figure in row[key].values()))
    for workers, figure in summary.get("speedup_by_workers", {}).items():
        print(f"Over stock with {workers} worker(s): {_show(figure)}")
    print(f"\nGeometric means of {summary['seeds']} seeds, with 95% intervals.")


def _estimate(logs: np.ndarray) -> dict[str, float]:
    # One seed's runs with different numbers of workers begin alike, so they are resampled together.
    by_seed, rng = logs.mean(axis=1), np.random.default_rng(0)
    means = np.mean([rng.choice(table, (_RESAMPLES, len(table))).mean(axis=1) for table in by_seed], axis=0)
    low, high = np.exp(np.percentile(means, [2.5, 97.5])).tolist()
    return {"mean": float(np.exp(logs.mean())), "low": low, "high": high}


def _show(figure: dict[str, float] | float) -> str:
    return "{mean:.2f} ({low:.2f}-{high:.2f})".format(**figure) if isinstance(figure, dict) else f"{figure:.1%}"
