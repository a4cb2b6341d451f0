import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

import hpo
from hpo.core.errors import InputError
from hpo.datasets.decoding import opened, to_pixels, upright
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from tests.support.sweeps import run_here, small_sweep

SIDE = 8
PICTURES = np.random.default_rng(0).integers(0, 256, (8, SIDE, SIDE, 3), dtype=np.uint16)


def png(values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">2I5B", SIDE, SIDE, 16, {2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def tiff(values, order="<", is_compressed=False, orientation=1):
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    tags = {256: SIDE, 257: SIDE, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8, 274: orientation}
    tags |= {277: 3, 278: SIDE, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def planar_tiff(values, order="<"):
    planes = values.transpose(2, 0, 1).astype(f"{order}u2").tobytes()
    size, end = len(planes) // 3, 8 + len(planes)
    offsets_and_sizes = struct.pack(f"{order}6H", 8, 8 + size, 8 + 2 * size, size, size, size)
    tags = {256: SIDE, 257: SIDE, 258: 16, 259: 1, 262: 2, 273: end, 277: 3, 278: SIDE, 279: end + 6, 284: 2}
    entries = b"".join(
        struct.pack(f"{order}2H2I", tag, 3, 3, value)
        if tag in (273, 279)
        else struct.pack(f"{order}2HI2H", tag, 3, 1, value, 0)
        for tag, value in tags.items()
    )
    header = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, end + 12)
    return header + planes + offsets_and_sizes + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


FORMATS = {
    "a.png": png,
    "little-endian.tif": tiff,
    "big-endian.tif": lambda values: tiff(values, ">"),
    "compressed.tif": lambda values: tiff(values, ">", is_compressed=True),
    "planar.tif": planar_tiff,
    "planar, big-endian.tif": lambda values: planar_tiff(values, ">"),
    "a.ppm": lambda values: b"P6 8 8 65535\n" + values.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("name", FORMATS)
def test_all_bits_are_read_as_often_as_asked(name, tmp_path):
    (tmp_path / name).write_bytes(FORMATS[name](values := PICTURES[0] * 251))
    with opened(tmp_path / name) as image:
        assert np.array_equal(image.read(), values) and np.array_equal(image.read(), values)


@pytest.mark.parametrize("name", FORMATS)
def test_without_levels_the_formats_range_is_scaled(name, tmp_path):
    (tmp_path / name).write_bytes(FORMATS[name](values := PICTURES[0] * 251))
    with opened(tmp_path / name) as image:
        assert np.array_equal(to_pixels(image, SIDE, 3), (values / 257).round())


def test_twelve_bit_colour_uses_the_whole_range_unless_the_levels_are_those_of_the_format(tmp_path):
    for number, picture in enumerate(PICTURES):
        (folder := tmp_path / str(number // 4)).mkdir(exist_ok=True)
        (folder / f"{number}.png").write_bytes(png(picture * 16))
    assert np.array_equal(load(Source(path=tmp_path)).pixels[np.arange(8)], PICTURES)
    assert np.array_equal(
        load(Source(path=tmp_path, levels="full")).pixels[np.arange(8)], (PICTURES * 16 / 257).round()
    )


def test_alpha_is_not_scaled_with_the_colours(tmp_path):
    (tmp_path / "a.png").write_bytes(png(np.full((SIDE, SIDE, 4), [0, 0, 4095, 13107])))
    with Image.open(tmp_path / "a.png") as image:
        assert to_pixels(image, SIDE, 3, levels=(0, 4095))[0, 0].tolist() == [204, 204, 255]


WIDE = np.random.default_rng(1).integers(0, 256, (6, 10, 3), dtype=np.uint8)


def picture_in(file, channels=3, **options):
    with opened(file) as image:
        return np.atleast_3d(upright(image, 10, channels, options.get("levels"), options.get("bands")))


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
@pytest.mark.parametrize(
    "values", [WIDE[..., 0], WIDE[..., 0] * np.uint16(257), WIDE * np.uint16(257)], ids=["grey", "deep", "colour"]
)
def test_a_tiff_that_is_stored_sideways_comes_out_upright(values, orientation, turns, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.rot90(values, turns), extratags=[(274, "H", 1, orientation)])
    channels = 1 if values.ndim == 2 else 3
    assert np.array_equal(picture_in(tmp_path / "a.tif", channels), WIDE[..., :channels])


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (WIDE / np.float32(255), {"photometric": "rgb"}),
        (
            WIDE.transpose(2, 0, 1) * np.uint16(257),
            {"photometric": "rgb", "planarconfig": "separate", "compression": "lzw"},
        ),
        (np.dstack([WIDE, WIDE[..., 0] // 9]) * np.uint16(257), {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (np.dstack([WIDE, WIDE[..., 0]]), {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
    ],
    ids=["float", "compressed planes", "infrared as alpha", "the same in 8 bits"],
)
def test_scientific_tiffs_give_their_colours(values, options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert np.array_equal(picture_in(tmp_path / "a.tif"), WIDE)


def test_white_is_zero_and_grey_with_alpha_are_read_as_their_8_bit_twins(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", 65535 - WIDE[..., 0] * np.uint16(257), photometric="miniswhite")
    assert np.array_equal(picture_in(tmp_path / "a.tif", 1), WIDE[..., :1])
    (tmp_path / "a.png").write_bytes(png(np.dstack([PICTURES[0, ..., 0] * 16, np.full((SIDE, SIDE), 65535)])))
    assert np.array_equal(picture_in(tmp_path / "a.png", 1, levels=(0, 4080)), PICTURES[0, ..., :1])


@pytest.mark.parametrize("as_pages", [False, True])
def test_of_many_bands_the_user_chooses_and_the_model_remembers(as_pages, tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (8, 14, 14, 13), dtype=np.uint8)
    for number, bands in enumerate(values):
        (folder := tmp_path / "images" / str(number // 4)).mkdir(parents=True, exist_ok=True)
        layout = (bands.transpose(2, 0, 1), None) if as_pages else (bands, "contig")
        tifffile.imwrite(folder / f"{number}.tif", layout[0], photometric="minisblack", planarconfig=layout[1])
    with pytest.raises(InputError, match=r"has 13 bands .*data\.bands"):
        load(Source(path=folder.parent))
    assert np.array_equal(
        load(Source(path=folder.parent, bands=[13, 1, 5])).pixels[np.arange(8)], values[..., [12, 0, 4]]
    )
    sweep = run_here(
        small_sweep({"epochs": 1}, data={"path": str(folder.parent), "bands": 7}, budget={"trials": 1}), tmp_path
    )
    classifier = hpo.load_model(sweep.folder)
    assert classifier.probabilities(folder / "7.tif").equal(classifier.probabilities(values[7]))
    with pytest.raises(InputError, match="lacks band 7"):
        classifier.predict(Image.fromarray(WIDE))
