import math
import random
import re
import shlex
import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from hpo.cli.commands import app
from hpo.config.domains import Choice, Range
from hpo.core.trial import SavedFile, TrialState
from hpo.results.report import page as report
from hpo.results.sweep import Sweep
from hpo.storage.folder import hold
from hpo.storage.ledger import Ledger
from hpo.storage.records import CaseRecord, SweepState
from hpo.sweep.report_writer import ReportWriter, write_sweep_report
from hpo.vision.outputs import VisionOutputs
from tests.support.browser import browser_page
from tests.support.invented import invented_result, invented_search, invented_trial, likes_high_lr
from tests.support.processes import hpo
from tests.support.sweeps import Notes, function_sweep, run_here, small_folder, small_sweep

MARKUP = ['<img src=x onerror="document.title=1">', "<b>bold<b> & {{ 7*7 }}", "<!--<script>"]
SPACE = {"dropout": {"min": 0, "max": 0.3}, "optimizer": ["adamw", "sgd"]}


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_here(small_sweep(SPACE), tmp_path_factory.mktemp("output"))


@pytest.fixture
def sweep_of(finished, tmp_path):
    def make(trials, **search_space):
        record = Ledger(finished.folder).sweep
        Ledger(tmp_path).write(*trials, sweep=replace(record, search_space={**record.search_space, **search_space}))
        return Sweep(tmp_path)

    return make


def render(sweep):
    return report.render(sweep, VisionOutputs())


def visit(page, path):
    """Opens a report, and checks that it drew every chart without a complaint or a request."""
    events = []
    listeners = dict.fromkeys(("request", "pageerror", "console"), lambda event: events.append(event))
    for name, listener in listeners.items():
        page.on(name, listener)
    page.goto(path.as_uri())
    page.wait_for_function("() => [...document.querySelectorAll('.chart')].every(c => c.querySelector('.main-svg'))")
    for name, listener in listeners.items():
        page.remove_listener(name, listener)
    assert [getattr(event, "url", event) for event in events] == [path.as_uri()]


def test_the_command_writes_a_page_that_shows_the_sweep_offline(finished, page):
    assert hpo("report", finished.folder).stdout == f"{finished.folder / 'report.html'}\n"
    visit(page, finished.folder / "report.html")

    ranked = finished.to_dataframe()
    assert page.locator("#leaderboard td:nth-child(1)").all_inner_texts() == [str(n) for n in ranked["number"]]
    assert page.locator("#leaderboard td:nth-child(2)").all_inner_texts() == [f"{v:.4f}" for v in ranked["value"]]
    assert page.evaluate("document.getElementById('progress').data[0].y.at(-1)") == ranked["value"].max()
    assert page.locator("#curves .trace").count() == 4
    assert sorted(page.locator("#parameters .xtitle").all_text_contents()) == ["dropout", "lr", "optimizer"]
    assert "too few trials to tell" in page.inner_text("#advice")

    right, cells = (sum(int(n or 0) for n in page.locator(f".matrix {c}").all_inner_texts()) for c in (".right", "td"))
    assert right / cells == pytest.approx(finished.best.test_accuracy)
    widths = page.eval_on_selector_all("#mistakes img", "all => all.map(i => i.naturalWidth)")
    assert widths == [28, 128] * (cells - right), "a picture and its heat map"
    assert all((small_folder() / name).is_file() for name in page.locator("#mistakes figure code").all_inner_texts())
    assert f"is right on {right / cells:.1%} of 18 test images" in page.inner_text("#headline")
    assert page.locator("section[id]").evaluate_all("all => all.map(s => s.id)")[:2] == ["summary", "mistakes"]


def test_names_and_labels_stay_text(tmp_path, page):
    for label, source in zip(MARKUP, sorted(small_folder().iterdir()), strict=True):
        shutil.copytree(source, tmp_path / "images" / label)
    (tmp_path / "nets.py").write_text(
        "from torch import nn\ndef build(note: str):\n    return nn.Sequential(nn.Flatten(), nn.Linear(784, 3))\n"
    )
    notes = [*MARKUP[:2], '</script><a href="x">link</a>']
    parameters = {"model": f"{tmp_path}/nets.py:build", "epochs": 1, "note": notes}
    sweep = {"name": MARKUP[0], "data": {"path": str(tmp_path / "images")}, "parameters": parameters}
    visit(page, write_sweep_report(run_here(sweep, tmp_path)))

    assert page.title() == f"{MARKUP[0]} · hpo report"
    assert sorted(page.locator("#classes td.text").all_inner_texts()) == sorted(MARKUP)
    assert sorted(page.locator("#parameters .ytick").all_text_contents()) == sorted(notes)
    assert page.locator("img[onerror], a").count() == 0


def test_a_thousand_trials(sweep_of, page):
    trials = invented_search(1000, likes_high_lr, epochs_done=lambda params: 9 if params["lr"] > 5e-3 else 1)
    visit(page, write_sweep_report(sweep_of(trials)))
    assert page.locator("#leaderboard tbody tr").count() == page.locator("#parameter-1 .point").count() == 1000
    assert page.locator("#importance .clear").count() == 1


def test_the_leaderboard_sorts_by_value_and_says_that_it_scrolls(sweep_of, page):
    trials = invented_search(30, likes_high_lr)
    visit(page, write_sweep_report(sweep_of(trials)))
    assert "down for all 30 rows" in page.inner_text("#leaderboard .scroll-hint")
    by_lr = [str(trial.number) for trial in sorted(trials, key=lambda trial: trial.params["lr"])]
    for expected in (by_lr, by_lr[::-1]):
        page.locator("#leaderboard").get_by_role("button", name=re.compile("^lr")).click()
        assert page.locator("#leaderboard td:nth-child(1)").all_inner_texts() == expected


def test_a_curves_tooltip_has_the_points_value_and_the_summary_the_kept_epoch(sweep_of, page):
    history = tuple(
        replace(invented_result(n, score), weights=SavedFile("w")) for n, score in enumerate((0.25, 0.75, 0.5), 1)
    )
    visit(page, write_sweep_report(sweep_of([invented_trial(0, {"lr": 0.1}, 0, history=history)])))
    page.evaluate("Plotly.Fx.hover('curves', [{curveNumber: 0, pointNumber: 2}])")
    assert page.text_content("#curves .hovertext").startswith("val_accuracy 0.5 at epoch 3trial 0: 0.7500 at best")
    assert "the kept weights are from epoch 2" in page.inner_text("#summary")


def test_the_page_grows_linearly_with_the_parameters(sweep_of):
    def size(count):
        names, rng = [f"p{index:03d}" for index in range(count)], random.Random(0)
        trials = [invented_trial(n, {name: rng.random() for name in names}, rng.random()) for n in range(20)]
        return len(render(sweep_of(trials, **{name: [CaseRecord(Range(0, 1))] for name in names})))

    small, middle, large = map(size, (20, 40, 80))
    assert large - middle == pytest.approx(2 * (middle - small), rel=0.05)


def test_on_a_phone_a_swipe_scrolls_and_the_confusion_matrix_is_whole(finished, page, tmp_path):
    confusion = [[a, b, 900 if a == b else 11] for a in range(10) for b in range(10)]
    with_test(finished, tmp_path, [f"a long name {index}" for index in range(10)], confusion)
    phone = page.context.browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    visit(phone, write_sweep_report(Sweep(tmp_path)))

    matrix = phone.locator(".matrix").bounding_box()
    assert 0 < matrix["x"] < matrix["x"] + matrix["width"] < 390 == phone.evaluate("document.body.scrollWidth")
    phone.locator("#progress").scroll_into_view_if_needed()
    chart, before = phone.locator("#progress").bounding_box(), phone.evaluate("scrollY")
    touch = phone.context.new_cdp_session(phone)
    for kind, moved in (("touchStart", 0), ("touchMove", 30), ("touchMove", 60), ("touchMove", 100)):
        touch.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": chart["y"] + 200 - moved}]}
        )
    phone.wait_for_function("before => scrollY > before", arg=before)
    phone.close()


@pytest.mark.parametrize("jobs", [0, 1])
def test_a_running_sweep(tmp_path, page, jobs):
    folder = run_here(small_sweep(), tmp_path, jobs=jobs).folder
    with hold(folder):
        visit(page, write_sweep_report(Sweep(folder)))
    assert page.inner_text("h1") == "small running"
    assert ("provisional" if jobs else "No trial has a score yet") in page.inner_text("body")


def test_a_pareto_search_shows_its_front(tmp_path, page):
    space = {"dim": [8, 16, 32, 64], "lr": 3e-3}
    sweep = run_here(small_sweep(space, metric=["val_accuracy", "flops"], search={"early_stopping": "none"}), tmp_path)
    visit(page, write_sweep_report(sweep))
    front = sweep.snapshot.ranking.front
    assert page.locator("#front td:first-child").all_inner_texts() == [str(trial.number) for trial in front]
    assert page.evaluate("document.getElementById('objective-1').data[0].x") == sorted(
        trial.measurements["flops"] for trial in front
    )


@pytest.mark.usefixtures("trusted_import")
def test_a_functions_sweep_shows_its_own_metrics(tmp_path, page):
    metric = [{"name": "loss", "mode": "min"}, {"name": "size", "mode": "max"}]
    sweep = run_here(function_sweep(tmp_path, "resuming", metric=metric), tmp_path)
    visit(page, sweep.folder / "report.html")
    assert page.locator("#curves .ytitle, #losses .ytitle").all_text_contents() == ["loss", "size"]
    assert page.locator("#front td:first-child").all_inner_texts() == [str(trial.number) for trial in sweep.front]
    assert page.locator("#size, #confusion").count() == 0
    assert "size" in page.locator("#leaderboard th").nth(2).inner_text()
    sizes = [sweep.snapshot.ranking.values(trial)["size"] for trial in sweep.snapshot.ranking.front]
    assert [float(text.replace(",", "")) for text in page.locator("#front td:last-child").all_inner_texts()] == (
        pytest.approx(sizes, rel=1e-5)
    )
    # More size is better, so a step of the front drops before it runs on to the next trial.
    assert page.evaluate("document.getElementById('objective-1').data[0].line.shape") == "vh"


def test_failures_are_grouped_by_cause_so_that_a_rare_one_is_listed(sweep_of, page):
    def failed(trial):
        line, message = (
            (7, f"MemoryError: {trial.number} MB\nTry less.") if trial.number != 20 else (9, "KeyError: <a>")
        )
        error = f'Traceback (most recent call last):\n  File "nets.py", line {line}, in build\n    x\n{message}\n'
        return replace(trial, state=TrialState.FAILED, error=error)

    visit(page, write_sweep_report(sweep_of(list(map(failed, invented_search(25, likes_high_lr))))))
    summaries = page.locator("#leaderboard summary").all_inner_texts()
    assert summaries == ["24 trials: MemoryError: 0 MB", "Trial 20: KeyError: <a>"]


def test_every_part_of_the_page_shows_the_number_that_decided(sweep_of, page):
    """A probe that is credited for its refit beats a trial with a higher score."""

    def trial(number, *accuracies, **fields):
        results = (invented_result(n, each, finished_at=10 * number + n) for n, each in enumerate(accuracies, 1))
        return invented_trial(number, {"lr": 0.1}, 0, history=tuple(replace(each, **fields) for each in results))

    trials = [trial(0, 0.5), trial(1, 0.9, 0.6, single_pass=True, margin=0.05), trial(2, 0.55, 0.62)]
    visit(page, write_sweep_report(sweep_of(trials)))
    assert page.locator("#leaderboard td:nth-child(2)").all_inner_texts() == ["0.6500", "0.6200", "0.5000"]
    curve = page.evaluate("document.getElementById('progress').data[0].y")
    assert curve == sorted(curve) and curve[-1] == pytest.approx(0.65)
    assert "It is ranked as 0.6500" in page.inner_text("#headline") and "flat" not in page.inner_text("body")


def with_test(finished, folder, classes, confusion, metric="val_accuracy", **fields):
    """A sweep of only the winner, with another test result."""
    ledger = Ledger(finished.folder)
    winner, record = ledger.trials[finished.best.number], ledger.sweep
    settings = type(record.settings).model_validate(
        record.settings.resolved() | {"metric": {"name": metric, "mode": "max"}}
    )
    record = replace(record, settings=settings, task=replace(record.task, details={"classes": classes}))
    test = replace(winner.test, details={"confusion": confusion, "mistakes": []}, **fields)
    Ledger(folder).write(replace(winner, number=0, test=test), sweep=record)
    return Sweep(folder)


def test_on_uneven_classes_the_sweeps_metric_leads_beside_a_constant_answer(finished, page, tmp_path):
    confusion, metrics = [[0, 0, 71], [1, 0, 6], [1, 1, 23]], {"accuracy": 0.94, "balanced_accuracy": 0.8966}
    sweep = with_test(
        finished, tmp_path, ["good", "bad"], confusion, "val_balanced_accuracy", metrics=metrics, samples=100
    )
    visit(page, write_sweep_report(sweep))
    assert re.search(
        r"89\.7% balanced accuracy.*one class gives 50\.0%.*94\.0%.*one class gives 71\.0%",
        page.inner_text("#headline"),
        re.DOTALL,
    )
    assert "test balanced accuracy" in page.inner_text("#summary").lower()


def test_long_class_names_can_be_told_apart_and_a_cut_test_is_explained(finished, page, tmp_path):
    classes = [f"Tomato___leaf_with_a_very_long_name_of_a_disease_{kind}" for kind in ("early", "late")]
    visit(page, write_sweep_report(with_test(finished, tmp_path, classes, [[0, 0, 9], [1, 1, 9]], cut_short=True)))
    assert page.locator(".matrix thead th").all_inner_texts() == ["1", "2"]
    rows = page.locator(".matrix tbody th")
    assert rows.all_inner_texts() == [f"{classes[0]} 1", f"{classes[1]} 2"]
    assert rows.evaluate_all("all => all.every(cell => cell.scrollWidth <= cell.clientWidth)")
    assert "only the test images that there was time for" in page.inner_text("#headline")


def test_a_sweep_that_ended_early_says_why(finished, page, tmp_path):
    record = Ledger(finished.folder).sweep
    settings = type(record.settings).model_validate(record.settings.resolved() | {"budget": {"time": "1h"}})
    result = invented_result(1, 1.0)
    result = replace(result, metrics={**result.metrics, "cv_accuracy": 1.0}, single_pass=True)
    probe = replace(invented_trial(0, {"epochs": "auto"}, 0, history=(result,)), done=True)
    Ledger(tmp_path).write(probe, sweep=replace(record, settings=settings))
    visit(page, write_sweep_report(Sweep(tmp_path)))
    assert "ended before its time: the winner is right on 100.0%" in page.inner_text("#headline")


def test_the_commands_on_a_page_work_when_pasted(finished, page, tmp_path, monkeypatch):
    visit(page, finished.folder / "report.html")
    commands = [text for text in page.locator("code").all_inner_texts() if text.startswith("hpo ")]
    monkeypatch.chdir(tmp_path)
    for command in commands:
        assert CliRunner().invoke(app, shlex.split(command)[1:]).exit_code == 0, command
    assert commands and not re.search(r"`|\ba acc", page.inner_text("body"))


@pytest.mark.parametrize(
    ("quality", "advice"),
    [
        (likes_high_lr, "The best trials sit at the upper bound of lr (0.01)"),
        (lambda p: 1.5 - likes_high_lr(p), "The best trials sit at the lower bound of lr (0.0001)"),
        (lambda p: 0.8 - 0.2 * (math.log10(p["lr"]) + 3) ** 2, "do not press against its bounds"),
        (lambda p: 0.8 - p["dropout"], "lower bound of dropout (0). Try leaving it at 0."),
        (lambda p: 0.7 + 0.1 * (p["optimizer"] == "sgd"), "all have optimizer = sgd"),
        (lambda p: 0.8, "No parameter stands out from chance"),
    ],
)
def test_advice_follows_the_evidence(sweep_of, quality, advice):
    (given,) = render(sweep_of(invented_search(60, quality))).partition("</ul>")[0].split("<li>")[1:]
    assert advice in given


def test_advice_names_the_bound_of_the_case_that_the_best_trials_use(sweep_of):
    cases = [CaseRecord(Range(1e-2, 0.5), 'optimizer == "muon"'), CaseRecord(Range(1e-4, 1e-2, log=True))]
    assert "upper bound of lr (0.01)" in render(sweep_of(invented_search(60, likes_high_lr), lr=cases))


def test_advice_on_divergence_and_on_a_smaller_model(sweep_of):
    trials = invented_search(60, lambda params: 0.8)
    trials = [replace(t, state=TrialState.DIVERGED) if t.params["lr"] > 5e-3 else t for t in trials]
    diverged = [t.params["lr"] for t in trials if t.state is TrialState.DIVERGED]
    winner = max(
        (t for t in trials if t.state is TrialState.COMPLETED), key=lambda t: t.history[-1].metrics["val_accuracy"]
    )
    text = render(sweep_of([*trials, replace(winner, number=60, measurements={"num_parameters": 100})]))
    assert f"{len(diverged)} trials diverged, all with lr of {min(diverged):.3g} or more" in text
    assert "Trial 60 comes within 0.005 of the winner with 100 parameters in place of 1k" in text


def test_a_report_that_cannot_be_written_costs_the_sweep_only_a_warning(sweep_of):
    folder, notes = sweep_of(invented_search(2, likes_high_lr)).folder, Notes()
    (folder / "report.html").mkdir()
    ReportWriter(folder, notes).write()
    assert "The report was not written" in notes


def test_on_a_phone_the_trial_and_its_score_stay_in_view_and_a_click_puts_the_best_first(finished, page):
    phone = page.context.browser.new_page(viewport={"width": 390, "height": 800})
    visit(phone, finished.folder / "report.html")
    cells = phone.locator("#leaderboard tbody tr:first-child td")
    before = [cells.nth(index).bounding_box()["x"] for index in range(3)]
    phone.eval_on_selector("#leaderboard .scroll", "box => box.scrollLeft = 1000")
    after = [cells.nth(index).bounding_box()["x"] for index in range(3)]
    assert before[:2] == after[:2] and after[2] < before[2]
    phone.locator("#leaderboard").get_by_role("button", name="val_accuracy").click()
    assert cells.nth(1).inner_text() == f"{max(trial.value for trial in finished.trials):.4f}"
    phone.close()


def test_a_chart_with_nothing_to_compare_is_left_out_and_a_single_result_is_a_dot(sweep_of, page):
    names = ["hf/facebook/dinov2-small", "timm/resnet18.a1_in1k"]
    trials = [
        invented_trial(n, {"model": name, "lr": 0.1}, 0, history=(invented_result(2, 0.5),))
        for n, name in enumerate(names)
    ]
    visit(page, write_sweep_report(sweep_of(trials, model=[CaseRecord(Choice(tuple(names)))])))
    assert page.locator("#curves .point").count() == 2
    assert page.locator("#parameters .ytick").all_text_contents() == names
    assert page.locator("#parameters .chart").bounding_box()["width"] > 1000
    assert page.locator("#size, #progress, #importance").count() == 0


def test_a_parameter_of_only_two_losing_trials_gets_no_chart(sweep_of, page):
    trials = [invented_trial(n, {"depth": n + 1, "lr": 0.1 * n} if n else {"depth": 1}, 0.9 - n / 10) for n in range(3)]
    domains = {"depth": [CaseRecord(Range(1, 10))], "lr": [CaseRecord(Range(0.1, 0.9))]}
    visit(page, write_sweep_report(sweep_of(trials, **domains)))
    assert page.locator("#parameters .xtitle").all_text_contents() == ["depth"]


def test_no_depth_below_one_is_advised(sweep_of):
    trials = [invented_trial(n, {"depth": 1 + n % 10}, 0.9 - n % 10 / 20) for n in range(60)]
    assert "lower bound of depth (1). Try leaving it at 1." in render(
        sweep_of(trials, depth=[CaseRecord(Range(1, 10))])
    )


def test_a_running_sweeps_page_reloads_in_place_and_says_when_it_is_out_of_date(sweep_of, page):
    folder = sweep_of(invented_search(40, likes_high_lr)).folder
    ledger, tab = Ledger(folder), page.context.browser.new_page()
    ledger.write(sweep=replace(ledger.sweep, state=SweepState.RUNNING))
    tab.add_init_script("setInterval = (callback) => { window.timeIsUp = callback; }")
    with hold(folder):
        visit(tab, write_sweep_report(Sweep(folder)))
        assert tab.locator("#outdated").is_hidden()
        for _ in range(2):
            tab.click("#leaderboard th:first-child")
        tab.evaluate("() => (leaderboard.scrollIntoView(), scrollBy(0, 40))")
        place = tab.locator("#leaderboard").bounding_box()["y"]
        ledger.write(invented_search(41, likes_high_lr)[-1])
        write_sweep_report(Sweep(folder))
    tab.add_init_script("const now = Date.now; Date.now = () => now() + 300000")
    with tab.expect_event("load"):
        tab.evaluate("() => void setTimeout(timeIsUp)")
    assert tab.locator("#leaderboard td").first.inner_text() == "40"
    assert tab.locator("#leaderboard").bounding_box()["y"] == pytest.approx(place, abs=1)
    assert tab.locator("#outdated").is_visible()
    assert "41 trials started" in tab.inner_text("#budget")
    tab.close()
