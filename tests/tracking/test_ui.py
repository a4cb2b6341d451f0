"""Two real sweeps, `status` and MLflow's UI side by side, and then the UI as a user sees it in a browser."""

import json
import os
import re
import signal
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from hpo import open_sweep
from hpo.core.errors import InputError
from hpo.tracking.ui import serving
from tests.support.browser import browser_page
from tests.support.processes import HPO, free_port, hpo
from tests.support.servers import ROOT, Server, status_of
from tests.support.sweeps import witnessed_sweep, write_sweep
from tests.support.tracking import Mirrored

FAULTS = [{"when": "lr == 0.02", "value": "raises"}, {"when": "lr == 0.03", "value": "nan"}, {"value": "none"}]
SWEEPS = {
    "rates": (
        {"lr": [1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.02, 0.03], "fault": {"cases": FAULTS}, "epochs": 4},
        {"budget": {"trials": 8}, "search": {"sampler": "grid", "early_stopping": "asha", "max_paused": 1}},
    ),
    "front": ({}, {"metric": ["val_accuracy", "num_parameters"], "search": {"early_stopping": "none"}}),
}
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("ui"), free_port()
    output, runs = home / "runs", {}
    env = {"HPO_OUTPUT": str(output), "PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])}

    def is_mirrored(name):
        return (home / name / "evidence.jsonl").exists() and any(
            t.mlflow_run_id for t in open_sweep(output / name).trials
        )

    with ExitStack() as stack:
        for name, (parameters, sections) in SWEEPS.items():
            (own := home / name).mkdir()
            (own / "gate").write_text("11")  # In the sixth epoch.
            sweep = witnessed_sweep(own, parameters, name=name, resources={"max_concurrent": 1}, **sections)
            command = [*HPO, "run", write_sweep(own / "sweep.yaml", sweep)]
            runs[name] = stack.enter_context(Server(command, own / "log", env))
        for name, run in runs.items():
            run.wait_until(lambda name=name: is_mirrored(name))
        ui = stack.enter_context(Server([*HPO, "ui", "--port", port], home / "log", env))
        ui.wait_until(lambda: "all sweeps: " in ui.log.read_text())
        meanwhile = json.loads(hpo("status", "--json", env=env).stdout)
        for name, run in runs.items():
            (home / name / "gate").unlink()
            assert run.process.wait(240) == 0, run.log.read_text()

        sweeps = {name: open_sweep(output / name) for name in SWEEPS}
        links = dict(re.findall(r"  (.*): (http.*)", ui.log.read_text()))
        yield SimpleNamespace(links=links, meanwhile=meanwhile, runs=runs, **sweeps)
        ui.process.send_signal(signal.SIGINT)
        assert ui.process.wait(240) == 130
        assert status_of(f"http://127.0.0.1:{port}") is None


@pytest.fixture(scope="module")
def page(seen):
    with browser_page(2400, 1000) as page:
        yield page


def visit(page, link):
    page.goto("about:blank")
    page.goto(link)


def wait_for_rows(page, names):
    """Returns the run names from top to bottom, once there are as many as in `names`."""
    cells = page.locator('.ag-row [col-id="attributes.`Run Name`"] a')
    expect(cells).to_have_count(len(names))
    return [
        name for _, name in sorted(cells.evaluate_all("all => all.map(a => [a.getBoundingClientRect().y, a.text])"))
    ]


def curves_drawn(page, runs):
    """The values of each line, once the chart has that many runs. It may draw a run both plain and smoothed."""
    script = """runs => {
        const lines = document.querySelector('.js-plotly-plot')?.data?.filter(line => line.y?.length) ?? [];
        return new Set(lines.map(line => line.name)).size >= runs && lines.map(line => line.y);
    }"""
    return {tuple(line) for line in page.wait_for_function(script, arg=runs, polling=500).json_value()}


def named(sweep, *states):
    return [f"{sweep.name}-{trial.number:03d}" for trial in sweep.trials if not states or trial.state in states]


def search(page, condition):
    """As the manual says: after the sweep's own condition, which is in the box."""
    box = page.get_by_test_id("search-box")
    box.fill(f"{box.input_value().partition(' AND ')[0]} AND {condition}")
    box.press("Enter")


def test_two_sweeps_status_and_the_ui_work_side_by_side(seen):
    assert {sweep["name"]: sweep["state"] for sweep in seen.meanwhile} == dict.fromkeys(SWEEPS, "running")
    for name, run in seen.runs.items():
        assert "MLflow at" not in run.log.read_text()
        Mirrored(getattr(seen, name).folder).assert_matches_ledger()


def test_a_sweeps_link_opens_its_leaderboard_and_compare_draws_the_chosen_trials(seen, page):
    visit(page, seen.links["rates"])
    shown = wait_for_rows(page, named(seen.rates))
    assert shown == [f"rates-{number:03d}" for number in seen.rates.to_dataframe()["number"]]

    marked = page.locator(".ag-row", has=page.locator('[col-id="tags.`winner`"]', has_text="true"))
    expect(marked).to_have_attribute("row-index", "0")

    for name in shown[:3]:
        row = page.locator(".ag-row", has_text=name).first
        row.get_by_label("toggle row selection").click()
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_text("Comparing 3 Runs")).to_be_visible()
    expect(page.locator(".parcoords .axis-title")).to_have_text(["lr", "score"])

    page.get_by_role("link", name="val_accuracy", exact=True).click()
    trials = [trial for trial in seen.rates.trials if f"rates-{trial.number:03d}" in shown[:3]]
    assert curves_drawn(page, 3) >= {tuple(result["val_accuracy"] for result in t.history) for t in trials}


def test_trials_can_be_filtered_by_their_ending_and_a_failed_one_shows_its_traceback(seen, page):
    visit(page, seen.links["rates"])
    wait_for_rows(page, named(seen.rates))
    for state in ("diverged", "stopped", "failed"):
        search(page, f"tags.state = '{state}'")
        expect(page.get_by_role("link", name=named(seen.rates, state)[0])).to_be_visible()
        assert sorted(wait_for_rows(page, named(seen.rates, state))) == named(seen.rates, state)
    page.get_by_role("link", name=named(seen.rates, "failed")[0]).click()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("error.txt").first.click()
    expect(page.locator("pre", has_text="Traceback")).to_contain_text("RuntimeError: the builder is broken")


def test_sweeps_compare_with_each_other_and_their_trials_nest_under_them(seen, page):
    visit(page, f"{seen.links['all sweeps']}&compareRunsMode=CHART")
    drawn = set(map(max, curves_drawn(page, 2)))
    assert drawn == {max(t.value or 0 for t in sweep.trials) for sweep in (seen.rates, seen.front)}

    visit(page, seen.links["front"].partition("&viewStateShareKey")[0])
    wait_for_rows(page, SWEEPS)
    page.locator(".ag-row", has_text="front").first.get_by_role("button").click()
    shown = wait_for_rows(page, [*SWEEPS, *named(seen.front)])
    assert sorted(shown[shown.index("front") + 1 :][:4]) == named(seen.front)


def test_the_pareto_front_is_a_column_and_the_documented_searches_keep_to_the_sweep(seen, page):
    visit(page, seen.links["front"])
    wait_for_rows(page, named(seen.front))
    expect(page.locator('.ag-row [col-id="tags.`pareto_front`"]', has_text="true")).to_have_count(len(seen.front.front))
    front = sorted(f"front-{trial.number:03d}" for trial in seen.front.front)
    search(page, "tags.pareto_front = 'true'")
    assert sorted(wait_for_rows(page, front)) == front
    search(page, "tags.state = 'completed'")  # The other sweep has such trials too.
    assert sorted(wait_for_rows(page, named(seen.front))) == named(seen.front)


def test_the_leaderboard_keeps_its_columns_after_a_reload_and_after_back(seen, page):
    def expect_columns():
        wait_for_rows(page, named(seen.rates))
        for column in ("score", "lr"):
            expect(page.locator(".ag-header-cell").get_by_text(column, exact=True)).to_be_visible()

    visit(page, seen.links["rates"])
    page.evaluate("localStorage.clear()")
    expect_columns()
    page.get_by_role("link", name="rates-000").click()
    expect(page.get_by_role("tab", name="Artifacts")).to_be_visible()
    page.go_back()
    expect_columns()
    page.evaluate("localStorage.clear()")
    page.reload()
    expect_columns()


def test_the_sweeps_run_leads_to_the_winning_model_with_its_scores(seen, page):
    visit(page, seen.links["rates"].partition("?")[0] + f"/{seen.rates.snapshot.record.mlflow_run_id}")
    page.get_by_role("link", name=f"rates-{seen.rates.best.number:03d}").and_(
        page.locator('[href*="/models/"]')
    ).first.click()
    expect(page.get_by_text("best_val_accuracy").first).to_be_visible()
    expect(page.get_by_text("batch_size").first).to_be_visible()


def test_a_port_in_use_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        serving(tmp_path, taken.getsockname()[1]).__enter__()
