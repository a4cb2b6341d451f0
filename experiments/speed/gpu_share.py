"""How much of a sweep's time the GPU is busy, by nvidia-smi's utilisation. `throughput` runs this on a GPU."""

import os
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

from ruamel.yaml import YAML

from experiments.speed.contest import run_hpo

SPACE = Path(__file__).parents[2] / "search_spaces/vit.yaml"


def print_busy_share(minutes: float) -> None:
    """Runs vit.yaml's space with `epochs: auto` and `cuda_graphs`, one trial at a time, on the first visible GPU."""
    sweep = YAML(typ="safe").load(SPACE)
    sweep |= {"budget": {"time": 60 * minutes}, "cuda_graphs": True, "resources": {"max_concurrent": 1}}
    sweep["parameters"]["epochs"] = "auto"
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as readings:
        with subprocess.Popen(query, stdout=readings) as monitor:
            try:
                run = run_hpo(sweep, Path(scratch))
            finally:
                monitor.terminate()
        readings.seek(0)
        shares = [int(word) / 100 for word in readings.read().split()]
        warnings = [line for line in Path(scratch, "output.log").read_text().splitlines() if "cuda_graphs" in line]
    first_result = round(len(shares) * run.results[0][0] / run.seconds)
    print(
        f"\nIn a sweep of {run.seconds:.0f} s and {run.trials} trials, the GPU was busy for {fmean(shares):.0%} of the "
        f"time, and for {fmean(shares[first_result:]):.0%} from the first result on.",
        *warnings,
        sep="\n",
    )
