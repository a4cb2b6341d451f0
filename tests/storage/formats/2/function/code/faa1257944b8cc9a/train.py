from pathlib import Path

from ray import tune


def train(config):
    checkpoint = tune.get_checkpoint()
    steps = int(Path(checkpoint.path, "steps").read_text()) if checkpoint else 0
    while steps := steps + 1:
        Path("steps").write_text(str(steps))
        metrics = {"loss": config["x"] ** 2 + 1 / steps, "steps": steps}
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory("."))
