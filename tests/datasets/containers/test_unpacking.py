"""Each kind of file with images inside gives the same images, labels and splits."""

import io
import shutil
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pandas
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.datasets.cache import cache_folder
from hpo.datasets.containers.unpacking import is_container
from hpo.datasets.detection.detection import find_layout
from hpo.datasets.loading import load
from hpo.datasets.opening import open_source
from hpo.vision.starter.images import settings_for_images
from tests.support.sweeps import garments

PIXELS = np.concatenate([garments(1, 10), garments(5, 10)])
LABELS = np.repeat(["größe", "sandal"], 10)
IS_TEST = np.arange(20) % 10 > 6
SPLITS = {"train": ~IS_TEST, "test": IS_TEST}


def loaded(path):
    data, _ = find_layout(settings_for_images(path, ()).data, print)
    assert data.path == str(path), "The sweep file names the user's file, so that the cache may be deleted."
    return load(open_source(data, path))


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


def parquet_of_views(folder):
    table = parquet.read_table(file := plain_parquet(folder))
    parquet.write_table(table.set_column(1, "content", table["content"].cast(pyarrow.binary_view())), file)
    return file


def zip_from_chinese_windows(folder):
    class InGbk(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode("gb18030"), self.flag_bits

    with zipfile.ZipFile(folder / "packed.zip", "w") as packed:
        for number, pixels in enumerate(PIXELS):
            member = InGbk(name := f"图片/{'test' if IS_TEST[number] else 'train'}/{LABELS[number]}/{number}.png")
            field = struct.pack("<BI", 1, zlib.crc32(name.encode("gb18030"))) + name.encode()
            member.extra = struct.pack("<2HB2H", 0x5455, 1, 0, 0x7075, len(field)) + field
            packed.writestr(member, png(pixels))
    return folder / "packed.zip"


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
    "Parquet of views": parquet_of_views,
    "zip in GBK": zip_from_chinese_windows,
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
    assert load(open_source(Data(path=str(path)), tmp_path)).fingerprint == loaded(path).fingerprint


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
    for images in (loaded(path), load(open_source(Data(path=str(path)), tmp_path))):
        assert list(map(images.label_of, range(len(images.labels)))) == LABELS[~IS_TEST].tolist()
        assert "6 row(s) have no label" in images.warnings[0]


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "npz", "zipped npz"])
def test_paths_name_the_members_and_only_the_content_decides_what_is_cached(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HPO_CACHE", str(tmp_path / "cache"))
    path, listed = KINDS[kind](tmp_path), tmp_path / "list.txt"
    data, _ = find_layout(Data(path=str(path)), print)
    images = load(open_source(data, tmp_path))
    shown = [row["path"] for row in images.inventory.rows(images.label_of)]
    assert shown[0] == f"{path}/{'images/0000000.tif' if 'npz' in kind else 'set/test/größe/7.png'}"
    listed.write_text(shown[3], encoding="utf-8")
    del images  # Pixels that are in use stay in the cache.

    def cached():
        return sorted(file.name for file in cache_folder().rglob("*") if file.suffix in (".png", ".tif", ".u8"))

    def left_out(place):
        keys = data.model_copy(update={"path": str(place), "leave_out": str(listed)})
        return load(open_source(keys, tmp_path)).inventory.listed.tolist()

    before = cached()
    path.chmod(0o600)
    path.touch()
    assert left_out(path) == [3] and cached() == before
    (tmp_path / "elsewhere").mkdir()
    assert left_out(path.rename(tmp_path / "elsewhere" / path.name)) == [3] and cached() == before


def test_a_changed_archive_replaces_its_files_but_not_those_of_its_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("HPO_CACHE", str(tmp_path / "cache"))
    path = archive("zip")(tmp_path)
    copy = shutil.copy(path, tmp_path / "copy.zip")
    assert loaded(copy).name == "copy.zip" and len(loaded(path).labels) == 20
    for number in (1, 2):
        with zipfile.ZipFile(path, "a") as packed:
            packed.writestr(f"set/train/sandal/bad{number}.png", b"")
        assert f"{path}/set/train/sandal/bad{number}.png is not a" in loaded(path).warnings[-1]
        assert len(list((cache_folder() / "unpacked/content").iterdir())) == 2 and not loaded(copy).warnings
    with zipfile.ZipFile(path, "w") as packed:
        packed.writestr("notes.txt", "")
    with pytest.raises(InputError, match=f"^{path} holds no images"):
        loaded(path)
