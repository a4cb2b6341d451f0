"""The commands. Each imports what it needs, so that `--help` and `status` start at once."""

import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hpo.cli.remote import SUBMITTED_TO, print_remote_status, print_submitted_summary, submit_and_follow
from hpo.core.errors import InputError
from hpo.core.formatting import printable
from hpo.display.output import echo

_EXAMPLE = """\b
Example, from a folder of photos to predictions:
  hpo run photos/ --time 10m
  hpo export photos model/
  hpo predict model/ new.jpg
"""

app = typer.Typer(
    help="Finds the best image classifier that a compute budget allows, or tunes your own script or program.",
    epilog=_EXAMPLE,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[Path, typer.Argument(metavar="FILE", help="A sweep file.")]
Folder = Annotated[str, typer.Argument(metavar="FOLDER", help="A sweep's folder, or its name in the output folder.")]
Output = Annotated[
    Path | None, typer.Option(help="The folder that holds sweeps. [default: HPO_OUTPUT, else experiments/runs]")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Changes a setting, such as budget.trials=40.")
]
Time = Annotated[
    str | None,
    typer.Option("--time", metavar="TIME", help="The time budget, such as 90s, 10m or 2h. [for images: 10m]"),
]
MaxSize = Annotated[str | None, typer.Option(metavar="SIZE", help="The most for the ONNX file, such as 15MB.")]
MaxLatency = Annotated[
    str | None, typer.Option(metavar="TIME", help="The most for one image on one core here, such as 20ms.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
DataKeys = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Answers what cannot be guessed, such as data.columns.label=dx."),
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="An export, a sweep, a checkpoint or an MLflow URI.")]
Dest = Annotated[Path, typer.Argument(metavar="DEST", help="The folder to write.")]
RayAddress = Annotated[str | None, typer.Option(help="A Ray cluster to join: HOST:PORT, or auto.")]


class Split(StrEnum):
    TRAIN = "train"
    VAL = "val"
    TEST = "test"
    ALL = "all"


SplitOption = Annotated[Split | None, typer.Option(case_sensitive=False, help="[default: test, else val, else all]")]


class Format(StrEnum):
    SAFETENSORS = "safetensors"
    ONNX = "onnx"
    PT2 = "pt2"


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hpo {version('vision-hpo')}")
        raise typer.Exit


def _parse_time(text: str | None) -> float | None:
    if text is None:
        return None
    from hpo.config.settings import parse_seconds

    try:
        seconds = float(parse_seconds(text))
    except ValueError as error:
        raise InputError(f"--time: {error}") from None
    if not 0 < seconds < float("inf"):
        raise InputError(f"--time is {text}. Give a duration above 0, such as 10m.")
    return seconds


def _with_time(budget: str | None, overrides: list[str] | None) -> list[str]:
    return [*([f"budget.time={_parse_time(budget)}"] if budget is not None else []), *(overrides or ())]


def _with_limits(size: str | None, latency: str | None, overrides: list[str] | None) -> list[str]:
    limits = {"size": size, "latency": latency}
    return [*(f"limits.{name}={value}" for name, value in limits.items() if value is not None), *(overrides or ())]


def _parse_recall(given: list[str] | None) -> tuple[float | None, tuple[str, ...]]:
    if not given:
        return None, ()
    classes, _, rate = given[0].rpartition("=")
    with suppress(ValueError):
        if classes and len(given) == 1:
            return float(rate), tuple(classes.split(","))
    raise InputError("Give --recall once, with the classes to catch and their share, such as Crack,Break=0.98.")


def _form(as_json: bool, as_csv: bool) -> str:
    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    return "json" if as_json else "csv" if as_csv else "table"


@contextmanager
def _resumable() -> Iterator[None]:
    """Ends an interrupted command with the way to continue it."""
    submitted = SUBMITTED_TO in os.environ
    try:
        yield
    except KeyboardInterrupt:
        from hpo.config.secrets import redact

        again = printable(redact(shlex.join(["hpo", *sys.argv[1:]])))
        how = "submit it again." if submitted else f"run the same command:\n  {again}"
        print(f"Interrupted. No finished trial or checkpoint is lost. To continue, {how}", file=sys.stderr)
        raise typer.Exit(130) from None


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


# `--help` lists the commands in this order, which is the one in which a newcomer needs them.
@app.command()
def init(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="Images, or a W&B sweep file.")],
    budget: Time = None,
    max_size: MaxSize = None,
    max_latency: MaxLatency = None,
    overrides: DataKeys = None,
) -> None:
    """Print a starter sweep file for your images or a W&B sweep."""
    from hpo.display.live import progress_reporter
    from hpo.workflows.init import starter_file

    overrides = _with_limits(max_size, max_latency, overrides)
    with progress_reporter() as reporter:
        text = starter_file(path, reporter.warn, reporter.note, _parse_time(budget), overrides)
    print(text, end="")


@app.command()
def audit(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A folder or a table of images, a sweep or its file.")],
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    budget: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="Use the features of a run this long. [default: 10m]")
    ] = None,
    output: Output = None,
    overrides: DataKeys = None,
) -> None:
    """List likely wrong labels, copies and outliers, and write a page of their pictures."""
    from hpo.cli.audit import print_audit
    from hpo.display.live import progress_reporter
    from hpo.workflows.audit import audit as run_audit

    form = _form(as_json, as_csv)
    with progress_reporter() as reporter:
        found = run_audit(path, output, _with_time(budget, overrides), reporter)
    print_audit(found, form)


@app.command()
def check(
    file: File,
    overrides: Overrides = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print each image's label, split and group.")] = False,
) -> None:
    """Validate a sweep file and show its plan, without training."""
    from hpo.cli.check import print_images, print_json, print_preview
    from hpo.display.live import progress_reporter
    from hpo.sweep.plan import make_plan, preview, read_sweep

    form = _form(as_json, as_csv)
    with progress_reporter() as reporter:
        plan = make_plan(*read_sweep(file, overrides or ()), reporter)
        previewed = preview(plan)
    if form == "table":
        print_preview(plan, previewed)
    elif form == "csv":
        print_images(plan)
    if previewed.budget_advice:
        reporter.warn(previewed.budget_advice)
    if as_json:
        print_json(plan, reporter.warnings)


@app.command()
def run(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A sweep file, images, or a Tune or Optuna script.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH... | -- ARG...]", help="More images, or the script's own.")
    ] = None,
    budget: Time = None,
    max_size: MaxSize = None,
    max_latency: MaxLatency = None,
    output: Output = None,
    overrides: Overrides = None,
    address: RayAddress = None,
) -> None:
    """Start a sweep, or continue it. Given a script, run it with each of its searches as a sweep."""
    began, submitted = time.monotonic(), SUBMITTED_TO in os.environ
    overrides = _with_limits(max_size, max_latency, overrides)
    if path.suffix.lower() == ".py" and not path.is_dir():
        from hpo.cli.script import run_and_summarise

        with _resumable():
            raise typer.Exit(run_and_summarise(path, arguments or [], output, _with_time(budget, overrides), address))
    with _resumable():
        from hpo.display.live import progress_reporter
        from hpo.display.tables import print_summary
        from hpo.engine.ray_engine import RayEngine
        from hpo.sweep.runner import run_sweep
        from hpo.workflows.starter import is_image_path, sweep_file_for

        changes, more = _with_time(budget, overrides), list(map(Path, arguments or ()))
        if arguments and not all(map(is_image_path, (path, *more))):
            raise InputError(
                f"Only a script takes further arguments, and images further images. Remove {shlex.join(arguments)}, "
                "or use --set."
            )
        with progress_reporter() as reporter:
            if is_image_path(path):
                path, downloading = sweep_file_for(path, output, changes, reporter, address, more)
                began += downloading
            sweep = run_sweep(
                path, output, engine=RayEngine(address), reporter=reporter, overrides=changes, began=began
            )
    (print_submitted_summary if submitted else print_summary)(sweep)


@app.command()
def status(
    folder: Annotated[str | None, typer.Argument(metavar="[FOLDER]", help="A sweep's folder or name.")] = None,
    output: Output = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    address: Annotated[str | None, typer.Option(metavar="URL", help="Look on the cluster that `submit` used.")] = None,
) -> None:
    """Show a sweep's leaderboard or, with no FOLDER, all sweeps."""
    from hpo.cli.status import print_status

    form = _form(as_json, as_csv)
    if address is not None:
        raise typer.Exit(print_remote_status(folder, address, output, form))
    print_status(folder, output, form)


@app.command()
def stop(
    folder: Folder,
    trial: Annotated[int | None, typer.Option(metavar="N", help="Stop only this trial, for good.")] = None,
    output: Output = None,
) -> None:
    """Stop a running sweep as Ctrl-C would, or one of its trials."""
    from hpo.sweep import steering

    echo(steering.stop(folder, trial, output))


@app.command()
def add(
    folder: Folder,
    values: Annotated[list[str] | None, typer.Argument(metavar="NAME=VALUE...", help="Such as lr=0.001.")] = None,
    parent: Annotated[
        int | None, typer.Option("--from", metavar="N", help="Start from this trial's parameters and checkpoint.")
    ] = None,
    output: Output = None,
) -> None:
    """Have a sweep try a configuration next, while it runs or on its next run."""
    from hpo.config.document import parse_values
    from hpo.storage.folder import find_sweep
    from hpo.sweep import steering
    from hpo.sweep.reporter import ProgressReporter

    number = steering.add(find_sweep(folder, output), parse_values(values or ()), parent, ProgressReporter().warn)
    echo("Queued, as the next trial that the sweep starts." if number is None else f"Added as trial {number}.")


@app.command()
def report(folder: Folder, output: Output = None) -> None:
    """Write FOLDER/report.html, one page that works offline."""
    from hpo.results.sweep import Sweep
    from hpo.storage.folder import find_sweep
    from hpo.sweep.report_writer import write_sweep_report

    echo(str(write_sweep_report(Sweep(find_sweep(folder, output)))))


@app.command()
def ui(
    output: Output = None, port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000
) -> None:
    """Serve the MLflow UI for the sweeps in the output folder."""
    from hpo.storage.folder import output_folder, sweep_folders
    from hpo.sweep.mirror import fill_store
    from hpo.tracking.ui import HOST, links, serving

    if not sweep_folders(home := output_folder(output)):
        raise InputError(f"There is no sweep in {home}. Start one with `hpo run`, or name another --output.")
    print("Starting MLflow...", file=sys.stderr)
    with serving(home, port) as server:
        fill_store(home, partial(echo, file=sys.stderr))
        lines = [f"  {name}: {link}" for name, link in links(home, port).items()]
        echo(f"MLflow is at http://{HOST}:{port} (Ctrl-C stops it)", *lines)
        raise typer.Exit(1 if server.wait() else 0)


@app.command()
def export(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A sweep's folder or name, or an MLflow URI.")],
    dest: Dest,
    format: Annotated[
        Format | None,
        typer.Option(
            case_sensitive=False, help="onnx and pt2 each add a file that loads without hpo. [with limits: onnx]"
        ),
    ] = None,
    trial: Annotated[int | None, typer.Option(help="Another trial than the winner.")] = None,
    int8: Annotated[
        bool | None, typer.Option(help="Quantise the ONNX file, and test it. [default: if the limits need it]")
    ] = None,
    recall: Annotated[
        list[str] | None, typer.Option(metavar="CLASS[,CLASS...]=0.98", help="Catch that share of those classes.")
    ] = None,
    accuracy: Annotated[
        float | None, typer.Option(metavar="0.99", help="Mark images as unsure, to be that accurate on the rest.")
    ] = None,
) -> None:
    """Write the winner, or the best model so far, as a self-contained folder."""
    from hpo.core.task import ExportOptions
    from hpo.display.live import progress_reporter
    from hpo.workflows.export import export as write

    options = ExportOptions(format, int8, *_parse_recall(recall), accuracy)
    with progress_reporter() as reporter:
        summary = write(folder, dest, trial=trial, options=options, reporter=reporter)
    echo(*summary)


@app.command()
def predict(
    model: Model,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Image files, or folders of them.")],
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    top: Annotated[int | None, typer.Option(min=1, metavar="K", help="Give the K most probable classes.")] = None,
    explain: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a heat map of each image there.")] = None,
) -> None:
    """Classify images with a trained model."""
    from hpo.cli.predict import predict_rows, print_predictions
    from hpo.display.live import progress_reporter

    form = _form(as_json, as_csv)
    with progress_reporter() as reporter:
        rows, faults = predict_rows(model, paths, top, explain, reporter)
    if rows:
        print_predictions(rows, form)
    if faults:
        raise InputError("\n".join(faults))


@app.command()
def evaluate(
    model: Model,
    path: Annotated[
        Path | None, typer.Argument(metavar="[PATH]", help="A folder or a table. [default: a sweep's own images]")
    ] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print each image's label and prediction.")] = False,
    split: SplitOption = None,
    overrides: DataKeys = None,
) -> None:
    """Score a trained model on labelled images."""
    from hpo.cli.evaluate import print_classified
    from hpo.display.live import progress_reporter
    from hpo.vision.evaluating import classify_at, classify_own

    form = _form(as_json, as_csv)
    if overrides and path is None:
        raise InputError("--set describes the images at PATH. Name them, or leave it out.")
    with progress_reporter() as reporter:
        if path is None:
            classified = classify_own(model, split, reporter.track, reporter.warn, is_for_a_list=as_csv)
        else:
            classified = classify_at(model, path, split, overrides or (), reporter.track, reporter.warn)
    print_classified(classified, form, reporter.warnings)


@app.command()
def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="An export, a sweep, a checkpoint or an MLflow URI.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The model that may replace it.")],
    path: Annotated[
        Path | None, typer.Argument(metavar="[PATH]", help="Labelled images. [default: a sweep's test split]")
    ] = None,
    as_json: AsJson = False,
    split: SplitOption = None,
    overrides: DataKeys = None,
) -> None:
    """Score two models on the same images that neither has seen, and say whether they differ."""
    from hpo.display.live import progress_reporter
    from hpo.vision.evaluating import compare_models

    with progress_reporter() as reporter:
        found = compare_models(old, new, path, split, overrides or (), reporter.track, reporter.warn)
    from hpo.cli.compare import print_comparison

    print_comparison(found, as_json=as_json)


@app.command()
def refit(
    folder: Folder,
    dest: Dest,
    epochs: Annotated[int | None, typer.Option(min=1, help="[default: as many as the winner had]")] = None,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="Other images than the sweep's.")] = None,
    overrides: Overrides = None,
    address: RayAddress = None,
) -> None:
    """Train the winner's settings on all the labelled images, and export the model."""
    with _resumable():
        from hpo.display.live import progress_reporter
        from hpo.engine.ray_engine import RayEngine
        from hpo.workflows.refit import refit as run_refit

        with progress_reporter() as reporter:
            summary = run_refit(
                folder,
                dest,
                epochs=epochs,
                images=data and data.absolute(),
                overrides=overrides or (),
                engine=RayEngine(address),
                reporter=reporter,
            )
    echo(*summary)


@app.command()
def submit(
    file: File,
    address: Annotated[str, typer.Option(metavar="URL", help="The Ray dashboard, such as http://127.0.0.1:8265.")],
    output: Annotated[
        Path | None, typer.Option(help="An absolute path on the head. [default: its HPO_OUTPUT, else ~/hpo-sweeps]")
    ] = None,
    overrides: Overrides = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Print the job's id and return at once.")] = False,
) -> None:
    """Run a sweep on a cluster, as a Ray job, and follow its log."""
    raise typer.Exit(submit_and_follow(file, address, output, overrides or (), wait=not no_wait))


@app.command()
def doctor() -> None:
    """Show this machine's devices, and train briefly on each."""
    from hpo.cli.doctor import print_diagnosis

    print_diagnosis()
