import numpy as np
import pytest
import tifffile
from PIL import Image

import hpo
from hpo.core.errors import InputError
from hpo.datasets.levels import common_levels, range_of
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from tests.support.sweeps import Notes, as_format_2, garments, run_here, small_sweep

DEPTHS = {
    "12 bits.png": lambda pixels: pixels.astype(np.uint16) * 16,
    "offset.tif": lambda pixels: 900 + pixels.astype(np.float32) / 2,
    "signed.tif": lambda pixels: pixels.astype(np.int32) * 8 - 1000,
}


def scans(root, name):
    """One class is half as bright as the other, which scaling each image on its own would hide."""
    pictures = np.concatenate([garments(5, 10) // 2, garments(5, 10)])
    for number, pixels in enumerate(pictures):
        (folder := root / ("bright" if number > 9 else "a dim")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(DEPTHS[name](pixels)).save(folder / f"{number:02} {name}")
    return root, pictures


@pytest.mark.parametrize("name", DEPTHS)
def test_levels_are_scaled_once_for_the_whole_set(name, tmp_path):
    root, pictures = scans(tmp_path, name)
    assert np.array_equal(load(Source(path=root)).pixels[np.arange(20)][..., 0], pictures)


def test_predictions_are_scaled_as_the_training_images_were(tmp_path):
    root, pictures = scans(tmp_path / "scans", "offset.tif")
    sweep = run_here(small_sweep({"lr": 0.01}, data={"path": str(root)}), tmp_path)
    classifier = hpo.load_model(sweep.folder)
    of_files = classifier.probabilities(sorted(root.glob("*/*")))
    assert of_files.equal(classifier.probabilities(map(Image.fromarray, pictures)))


def test_given_levels_go_first_and_are_part_of_the_fingerprint(tmp_path):
    root, pictures = scans(tmp_path, "12 bits.png")
    given = load(Source(path=root, levels=(0.0, 8160.0)))
    assert abs(given.pixels[np.arange(20)][..., 0] - pictures / 2).max() <= 0.5
    assert given.fingerprint != load(Source(path=root)).fingerprint


def test_hot_pixels_and_gaps_do_not_decide_the_range_and_a_full_one_stays_as_it_is(tmp_path):
    values = np.tile(np.float32([10, 20]), (200, 100))
    values[0, :3] = 1e9, np.nan, -np.inf
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert range_of(str(tmp_path / "a.tif")) == (10, 20)
    found = [common_levels(ranges) for ranges in ([(9, 50_000)], [(0, 0.2), (0.1, 0.9)], [(3, 250)], [(7, 7)])]
    assert found == [(0, 65535), (0, 1), (0, 255), None]


def test_a_sweep_of_the_first_release_goes_on_reading_its_images_as_it_did(tmp_path):
    root, _ = scans(tmp_path / "scans", "12 bits.png")
    sweep = small_sweep({"epochs": 1}, data={"path": str(root)}, budget={"trials": 1})
    first = run_here(sweep | {"data": {"path": str(root), "levels": "full", "duplicates": "keep"}}, tmp_path)
    as_format_2(first.folder, began_in_0_1=True)
    Image.fromarray(garments(5, 11)[-1]).save(root / "bright/new.pgm")
    for trials in (2, 3):
        continued = run_here(sweep | {"budget": {"trials": trials}}, tmp_path, notes=(notes := Notes()))
        assert len(continued.trials) == trials and "they match **/*.pgm in data.exclude" in notes
        assert hpo.load_model(continued.folder)._card.levels is None and "Changed data" not in notes


def test_a_dark_int64_array_is_predicted_as_the_scan_that_it_is(tmp_path):
    root, pictures = scans(tmp_path / "scans", "12 bits.png")
    classifier = hpo.load_model(run_here(small_sweep({"epochs": 1}, data={"path": str(root)}), tmp_path).folder)
    assert classifier.probabilities(pictures.astype(np.int64)).equal(classifier.probabilities(pictures.astype("u2")))


def write_tile(file, values, no_data, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(file, values, extratags=[("GDAL_NODATA", "s", 0, no_data)], **options)


@pytest.mark.parametrize(
    ("kind", "value", "tag"),
    [
        ("f4", -9999, "-9999"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", np.nan, "nan"),
        ("f8", -9999.9, "-9999.9"),
        ("i2", 32767, "32767"),
        ("u2", 0, "0"),
    ],
)
def test_no_data_is_outside_the_range(kind, value, tag, tmp_path):
    write_tile(tmp_path / "a.tif", np.array([[value, 100, 300]], kind), tag)
    write_tile(tmp_path / "empty.tif", np.full((2, 2), value, kind), tag)
    assert (range_of(str(tmp_path / "a.tif")), range_of(str(tmp_path / "empty.tif"))) == ((100, 300), None)


def test_no_data_is_found_where_white_is_zero(tmp_path):
    write_tile(tmp_path / "a.tif", np.uint16([[0, 65435, 65235]]), "0", photometric="miniswhite")
    assert range_of(str(tmp_path / "a.tif")) == (100, 300)


def test_a_sweep_continues_only_on_the_range_that_it_began_with(tmp_path):
    root, pictures = tmp_path / "tiles", garments(5, 20).astype(np.uint16)
    pictures[::2, :4] = 65535
    for number, pixels in enumerate(pictures):
        write_tile(root / "ab"[number // 10] / f"{number:02}.tif", pixels, "65535")
    assert np.array_equal(load(Source(path=root)).pixels[np.arange(20)][..., 0], pictures.clip(max=255))

    def run(trials, **keys):
        data = {"path": str(root), **keys}
        return run_here(small_sweep({"epochs": 1}, data=data, budget={"trials": trials}), tmp_path)

    run(1, levels=[0, 65535])
    with pytest.raises(InputError, match="from the levels 0 to 65535, and they now measure 0 to 255"):
        run(2)
    assert len(run(2, levels=[0, 65535]).trials) == 2
