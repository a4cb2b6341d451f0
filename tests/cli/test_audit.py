"""`audit` with the real DINOv2-small, on garments with planted faults."""

import csv
import io
import json
import shutil

import pytest
from PIL import Image

from hpo.cli.commands import audit, check
from hpo.models.backbones.catalogue import DINOV2_SMALL
from hpo.models.backbones.dinov2 import DinoV2
from tests.support.backbones import backbone_sweep, download
from tests.support.browser import browser_page
from tests.support.sweeps import run_here, small_folder, write_sweep

SANDAL = "<i>sandal"
PROBE = {"model": DINOV2_SMALL, "image_size": 42, "freeze": 1}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = shutil.copytree(small_folder(), tmp_path_factory.mktemp("audit") / "photos")
    (root / "sandal").rename(root / SANDAL)
    (root / "trouser/3.png").rename(root / "bag/wrong.png")
    shutil.copy(root / "bag/1.png", root / "bag/twin.png")
    shutil.copy(root / "trouser/5.png", root / SANDAL / "conflict.png")
    Image.new("L", (28, 28)).save(root / "bag/black.png")
    return root


@pytest.fixture
def settings(photos):
    download(DINOV2_SMALL)
    parameters = {**PROBE, "fit_head": True, "head": "ridge", "features": "pooled", "epochs": 1}
    return backbone_sweep(parameters, data={"path": str(photos)}, search={"points_to_evaluate": [PROBE]})


def names(rows, problem):
    return [row["path"].rpartition("photos/")[2] for row in rows if row["problem"] == problem]


def test_each_planted_fault_is_listed_and_shown_and_a_sweep_needs_no_new_features(
    settings, photos, tmp_path, capsys, monkeypatch
):
    before = {file: file.stat().st_ctime_ns for file in photos.rglob("*")}
    audit(write_sweep(tmp_path / "sweep.yaml", settings), as_csv=True, output=tmp_path)
    listed = capsys.readouterr().out
    rows = list(csv.DictReader(io.StringIO(listed)))
    assert list(rows[0])[:5] == ["path", "label", "problem", "suggestion", "score"]
    assert set(names(rows, "label")[:2]) == {"bag/wrong.png", f"{SANDAL}/conflict.png"}
    assert {row["suggestion"] for row in rows if row["problem"] == "conflict"} == {"trouser"}
    assert (names(rows, "duplicate"), names(rows, "outlier")[0]) == (["bag/1.png", "bag/twin.png"], "bag/black.png")
    assert [float(row["score"]) for row in rows] == sorted((float(row["score"]) for row in rows), reverse=True)
    page = (tmp_path / "small-audit.html").read_text()
    assert "bag/wrong.png" in page and "&lt;i&gt;sandal" in page and SANDAL not in page
    assert before == {file: file.stat().st_ctime_ns for file in photos.rglob("*")}

    batches, forward = [], DinoV2.forward
    monkeypatch.setattr(DinoV2, "forward", lambda self, images: batches.append(len(images)) or forward(self, images))
    (tmp_path / "out.csv").write_text(
        "".join(line for line in listed.splitlines(True) if "wrong" not in line and ",label," not in line)
    )
    settings["data"] |= {"leave_out": str(tmp_path / "out.csv"), "test_fraction": 0}
    sweep = run_here(settings, tmp_path)
    assert sum(batches) < 30 and "data.leave_out leaves" in " ".join(sweep.warnings)
    check(write_sweep(tmp_path / "sweep.yaml", settings), as_csv=True)
    assert f"{photos}/bag/black.png,bag,in data.leave_out," in capsys.readouterr().out


def test_the_report_of_a_probe_shows_the_suspects_among_its_images(settings, tmp_path):
    sweep = run_here(settings, tmp_path)
    report = (sweep.folder / "report.html").read_text()
    assert "bag/wrong.png" in report.partition('id="mistakes"')[2] and 'id="audit"' in report


@pytest.mark.usefixtures("no_hub")
def test_a_folder_without_the_weights_still_gets_its_copies_and_blank_images(photos, tmp_path, capsys):
    audit(photos, as_json=True, output=tmp_path)
    out, err = capsys.readouterr()
    assert [row["problem"] for row in json.loads(out)] == ["outlier", "conflict", "conflict", "duplicate", "duplicate"]
    assert "The labels are not checked" in err
    assert [file.name for file in tmp_path.iterdir()] == ["photos-audit.html"]
    with browser_page() as page:
        page.goto((tmp_path / "photos-audit.html").as_uri())
        sets = [sorted(each.locator("code").all_inner_texts()) for each in page.locator(".set").all()]
        assert sets == [[f"{SANDAL}/conflict.png", "trouser/5.png"], ["bag/1.png", "bag/twin.png"]]
        assert page.get_by_text(f"hpo audit {photos} --csv > fixes.csv").count() == 1


def test_a_class_that_is_all_copies_is_audited(settings, tmp_path, capsys):
    root = shutil.copytree(small_folder(), tmp_path / "photos", ignore=shutil.ignore_patterns("[1-3]?.png"))
    for number in range(1, 10):
        shutil.copy(root / "bag/0.png", root / f"bag/{number}.png")
    audit(write_sweep(tmp_path / "sweep.yaml", settings | {"data": {"path": str(root)}}), as_csv=True, output=tmp_path)
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert names(rows, "duplicate") == [f"bag/{number}.png" for number in range(10)]
