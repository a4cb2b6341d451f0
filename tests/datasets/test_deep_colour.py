import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from hpo.datasets.decoding import opened, to_pixels
from hpo.datasets.deep_colour import read_deep_colour
from hpo.datasets.loading import load
from hpo.datasets.source import Source

SIDE = 8
PICTURES = np.random.default_rng(0).integers(0, 256, (8, SIDE, SIDE, 3), dtype=np.uint16)


def png(values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">2I5B", SIDE, SIDE, 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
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
    "upside down.tif": lambda values: tiff(values[::-1, ::-1], orientation=3),
}


@pytest.mark.parametrize("name", FORMATS)
def test_all_bits_are_read_as_often_as_asked(name, tmp_path):
    (tmp_path / name).write_bytes(FORMATS[name](values := PICTURES[0] * 251))
    with opened(tmp_path / name) as image:
        assert np.array_equal(read_deep_colour(image), values) and np.array_equal(read_deep_colour(image), values)


@pytest.mark.parametrize("name", FORMATS)
def test_without_levels_the_upper_byte_is_kept(name, tmp_path):
    (tmp_path / name).write_bytes(FORMATS[name](values := PICTURES[0] * 251))
    with opened(tmp_path / name) as image:
        assert np.array_equal(to_pixels(image, SIDE, 3), values >> 8)


def test_twelve_bit_colour_uses_the_whole_range_unless_the_levels_are_those_of_the_format(tmp_path):
    for number, picture in enumerate(PICTURES):
        (folder := tmp_path / str(number // 4)).mkdir(exist_ok=True)
        (folder / f"{number}.png").write_bytes(png(picture * 16))
    assert np.array_equal(load(Source(path=tmp_path)).pixels[np.arange(8)], PICTURES)
    assert np.array_equal(load(Source(path=tmp_path, levels="full")).pixels[np.arange(8)], PICTURES // 16)


def test_alpha_is_not_scaled_with_the_colours(tmp_path):
    (tmp_path / "a.png").write_bytes(png(np.full((SIDE, SIDE, 4), [0, 0, 4095, 13107])))
    with Image.open(tmp_path / "a.png") as image:
        assert to_pixels(image, SIDE, 3, levels=(0, 4095))[0, 0].tolist() == [204, 204, 255]
