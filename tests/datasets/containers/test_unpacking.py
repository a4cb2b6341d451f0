"""Each kind of file with images inside gives the same images, labels and splits."""

import io
import shutil
import tarfile
import zipfile

import numpy as np
import pandas
import pytest
from PIL import Image

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.datasets.cache import cache_folder
from hpo.datasets.containers.unpacking import is_container
from hpo.datasets.detection.detection import find_layout
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from hpo.vision.starter.images import settings_for_images
from tests.support.sweeps import garments

PIXELS = np.concatenate([garments(1, 10), garments(5, 10)])
LABELS = np.repeat(["größe", "sandal"], 10)
IS_TEST = np.arange(20) % 10 > 6
SPLITS = {"train": ~IS_TEST, "test": IS_TEST}


def loaded(path):
    data, _ = find_layout(settings_for_images(path, ()).data, print)
    assert data.path == str(path), "The sweep file names the user's file, so that the cache may be deleted."
    return load(Source.of(data, path))


def content_of(images):
    """Each image's pixels, label, and whether it is for the test."""
    rows = np.arange(len(images.labels))
    return {(images.pixels[rows][row].tobytes(), images.label_of(row), row in images.splits["test"]) for row in rows}


def png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def archive(kind):
    def write(folder):
        for number, pixels in enumerate(PIXELS):
            (inner := folder / "set" / ("test" if IS_TEST[number] else "train") / LABELS[number]).mkdir(
                parents=True, exist_ok=True
            )
            (inner / f"{number}.png").write_bytes(png(pixels))
        return folder / shutil.make_archive(folder / "packed", kind, folder, "set")

    return write


def hub_shards(folder):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=sorted(set(LABELS)))})
    (folder / "data").mkdir()
    for split, rows in SPLITS.items():
        columns = {"image": list(map(Image.fromarray, PIXELS[rows])), "label": LABELS[rows].tolist()}
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / f"data/{split}-00000-of-00001.parquet")
    return folder


def plain_parquet(folder):
    columns = {"Class": LABELS, "content": list(map(png, PIXELS)), "Split": np.where(IS_TEST, "Test", "Train")}
    pandas.DataFrame(columns).to_parquet(folder / "all.PARQUET")
    return folder / "all.PARQUET"


def npz(folder):
    arrays = {
        f"{kind}_{split}": each[rows]
        for split, rows in SPLITS.items()
        for kind, each in (("x", PIXELS[:, None] / 255), ("y", LABELS))
    }
    np.savez(folder / "arrays.npz", **arrays)
    return folder / "arrays.npz"


def pixel_columns(separator, title):
    def write(folder):
        for split, rows in SPLITS.items():
            frame = pandas.DataFrame(PIXELS[rows].reshape(-1, 784)).add_prefix("Pixel").assign(Label=LABELS[rows])
            text = frame.to_csv(sep=separator, index=False, lineterminator="\r\n")
            (folder / f"{split}.csv").write_text(title + text + "\r\n", encoding="utf-8-sig", newline="")
        return folder

    return write


def pixels_in_a_cell(folder):
    cells = [" ".join(map(str, pixels.ravel())) for pixels in PIXELS]
    columns = {"kind": LABELS, "pixels": cells, "Usage": np.where(IS_TEST, "PublicTest", "Training")}
    pandas.DataFrame(columns).to_csv(folder / "faces.csv", index=False)
    return folder / "faces.csv"


def zipped_npz(folder):
    return folder / shutil.make_archive(folder / "packed", "zip", folder, npz(folder).name)


KINDS = {
    "zip": archive("zip"),
    "tar.gz": archive("gztar"),
    "the hub's shards": hub_shards,
    "Parquet": plain_parquet,
    "npz": npz,
    "zipped npz": zipped_npz,
    "pixel columns": pixel_columns(",", ""),
    "from a spreadsheet": pixel_columns(";", "Garments\r\n\r\n"),
    "pixels in a cell": pixels_in_a_cell,
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_same_and_again_once_the_cache_is_deleted(kind, tmp_path):
    images = loaded(path := KINDS[kind](tmp_path))
    assert content_of(images) == set(zip((pixels.tobytes() for pixels in PIXELS), LABELS, IS_TEST, strict=True))
    shutil.rmtree(cache_folder() / "unpacked")
    assert loaded(path).fingerprint == images.fingerprint


@pytest.mark.parametrize("kind", ["npz", "the hub's shards"])
def test_a_sweep_file_needs_only_the_path(kind, tmp_path):
    path = KINDS[kind](tmp_path)
    assert load(Source.of(Data(path=str(path)), tmp_path)).fingerprint == loaded(path).fingerprint


def test_a_table_of_pixels_may_have_other_columns_and_a_missing_pixel_is_named(tmp_path):
    frame = pandas.DataFrame(PIXELS.reshape(-1, 784)).add_prefix("pixel").assign(label=LABELS, note="ok", blank="")
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert np.array_equal(loaded(tmp_path / "a.csv").pixels[np.arange(20)][..., 0], PIXELS)
    frame.assign(pixel5=frame["pixel5"].where(frame.index != 2)).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(InputError, match="row 3 of the data has a pixel that is missing"):
        loaded(tmp_path / "b.csv")


@pytest.mark.parametrize(("prefix", "suffix"), [("has_colour_", ""), ("", ".jpg")])
def test_a_wide_table_of_labels_is_no_table_of_pixels(tmp_path, prefix, suffix):
    frame = pandas.DataFrame(np.eye(64, dtype=int), index=[f"image{n}{suffix}" for n in range(64)])
    frame.add_prefix(prefix).to_csv(tmp_path / "labels.csv", index_label="image")
    assert not is_container(tmp_path / "labels.csv")


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["alternating", "in planes"])
def test_colour_pixels_without_a_header_are_read_in_either_order(order, tmp_path):
    colours = (PIXELS[..., None] * [1, 0.6, 0.2]).astype(np.uint8)
    np.savetxt(tmp_path / "a.csv", np.c_[np.arange(20) // 10, colours.transpose(order).reshape(20, -1)], "%d", ",")
    assert np.array_equal(loaded(tmp_path / "a.csv").pixels[np.arange(20)], colours)


def test_an_archive_writes_nothing_outside_the_cache_and_follows_no_link(tmp_path):
    (tmp_path / "secret.png").write_bytes(png(garments(8, 1)[0]))
    with tarfile.open(path := archive("tar")(tmp_path), "a") as packed:
        link = tarfile.TarInfo("set/train/sandal/link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret.png")
        packed.addfile(link)
    assert len(loaded(path).labels) == 20
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as packed:
        packed.writestr("a/../../../../escaped.png", b"")
    with pytest.raises(InputError, match="outside its own folder"):
        loaded(tmp_path / "bad.zip")
    assert not list(cache_folder().rglob("escaped.png"))


def test_a_bomb_a_damaged_archive_and_a_pickle_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as packed:
        packed.writestr("a/1.png", b"")
        packed.infolist()[0].file_size = 2 * 10**9
    (tmp_path / "cut.zip").write_bytes(archive("zip")(tmp_path).read_bytes()[:-100])
    np.savez(tmp_path / "objects.npz", images=np.array([{}], object))
    for name, message in {
        "bomb.zip": "more than 1GB",
        "cut.zip": "cannot be unpacked",
        "objects.npz": "Object arrays",
    }.items():
        with pytest.raises(InputError, match=message):
            loaded(tmp_path / name)


def test_minus_one_in_an_npz_with_classes_is_no_label(tmp_path):
    numbers = np.where(IS_TEST, -1, np.arange(20) // 10)
    np.savez(path := tmp_path / "a.npz", images=PIXELS, labels=numbers, classes=["größe", "sandal"])
    for images in (loaded(path), load(Source.of(Data(path=str(path)), tmp_path))):
        assert list(map(images.label_of, range(len(images.labels)))) == LABELS[~IS_TEST].tolist()
        assert "6 row(s) have no label" in images.warnings[0]
