import io
import random
import struct

import numpy as np
import pytest
from PIL import Image
from pillow_heif import register_heif_opener

from hpo.core.errors import InputError
from hpo.datasets.decoding import MAX_PIXELS, UnreadableImageError, opened, to_pixels
from tests.support.pictures import WAYS_TO_SAVE
from tests.support.sweeps import garments

SANDAL = garments(5, 1)[0]


def decode(path, size=28, channels=3):
    with opened(path) as image:
        return to_pixels(image, size, channels)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", WAYS_TO_SAVE)
def test_every_way_to_save_gives_the_picture_back(name, channels, tmp_path):
    WAYS_TO_SAVE[name](Image.fromarray(SANDAL), tmp_path / name)
    pixels = decode(tmp_path / name, channels=channels)
    assert pixels.shape == (28, 28, channels)
    assert np.abs(pixels.astype(int) - SANDAL[..., None]).max() <= (12 if ".jp" in name.lower() else 0)


@pytest.mark.parametrize("levels", [SANDAL / np.float32(255), SANDAL.astype(np.float32), SANDAL.astype(">u2") * 257])
def test_other_depths_are_scaled_to_eight_bits(levels, tmp_path):
    Image.fromarray(levels).save(tmp_path / "a.tif")
    assert np.array_equal(decode(tmp_path / "a.tif", channels=1)[..., 0], SANDAL)


@pytest.mark.parametrize("name", ["a.ppm", "a.PGM", "a.avif", "phone.HEIC"])
def test_netpbm_avif_and_heic_are_read_upright(name, tmp_path):
    register_heif_opener()
    image, exif = Image.fromarray(SANDAL).convert("L" if "PGM" in name else "RGB"), Image.Exif()
    if name.endswith(("avif", "HEIC")):
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    image.save(tmp_path / name, quality=100, exif=exif.tobytes())
    assert np.abs(decode(tmp_path / name).astype(int) - SANDAL[..., None]).max() <= 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_parts_are_white(mode, tmp_path):
    Image.new(mode, (8, 8)).save(tmp_path / "a.png", **({"transparency": 0} if mode == "P" else {}))
    assert (decode(tmp_path / "a.png", 8) == 255).all()


def test_a_wide_image_is_cropped_to_its_centre_and_not_squeezed(tmp_path):
    Image.fromarray(np.pad(SANDAL, ((0, 0), (20, 20)), constant_values=255)).save(tmp_path / "a.png")
    assert np.array_equal(decode(tmp_path / "a.png", channels=1)[..., 0], SANDAL)


def test_the_content_counts_and_not_the_extension(tmp_path):
    Image.fromarray(SANDAL).save(tmp_path / "a.jpg", "PNG")
    assert np.array_equal(decode(tmp_path / "a.jpg", channels=1)[..., 0], SANDAL)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_300, 30_000])
def test_an_image_past_the_limit_is_refused_from_its_header(side, tmp_path):
    Image.new("1", (8, 8)).save(path := tmp_path / "huge.bmp")
    content = bytearray(path.read_bytes())
    content[18:26] = side.to_bytes(4, "little") * 2
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"huge.bmp has more than {MAX_PIXELS:,} pixels") as caught:
        decode(path)
    assert not isinstance(caught.value, UnreadableImageError)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", ["横向き.jpg", "palette.PNG", "lossless.WebP", "windows.bmp", "sideways.tiff"])
def test_a_damaged_file_decodes_or_is_named(name, tmp_path):
    WAYS_TO_SAVE[name](Image.fromarray(SANDAL), tmp_path / name)
    whole, rng, refused = (tmp_path / name).read_bytes(), random.Random(0), []
    for _ in range(100):
        content = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        content[rng.randrange(min(120, len(content)))] = rng.randrange(256)
        try:
            with opened(name, io.BytesIO(content)) as image:
                assert to_pixels(image, 8, 3).shape == (8, 8, 3)
        except InputError as error:
            refused.append(str(error))
    assert refused
    assert all(message.startswith(name) for message in refused)


def test_white_strokes_on_a_clear_ground_stay_visible(tmp_path):
    Image.fromarray(np.dstack([np.full_like(SANDAL, 255), SANDAL])).save(tmp_path / "a.png")
    assert np.array_equal(decode(tmp_path / "a.png", channels=1)[..., 0], SANDAL)


def test_a_mistyped_exif_tag_costs_neither_the_picture_nor_its_rotation(tmp_path):
    tags = struct.pack("<2HI2H", 0x0112, 3, 1, 6, 0) + struct.pack(
        "<2HI4s", 0x011A, 2, 3, b"72\0\0"
    )  # A resolution as text.
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(SANDAL)).save(tmp_path / "a.jpg", quality=100, exif=exif)
    assert np.abs(decode(tmp_path / "a.jpg").astype(int) - SANDAL[..., None]).max() <= 3


def test_a_very_large_image_is_shrunk_first_and_running_out_of_memory_names_it(tmp_path, monkeypatch):
    Image.fromarray(SANDAL).convert("RGBA").resize((1120, 1120), Image.Resampling.BILINEAR).save(tmp_path / "a.png")
    whole = decode(tmp_path / "a.png")
    monkeypatch.setattr("hpo.datasets.decoding._LARGE_PIXELS", 1000)
    assert np.abs(decode(tmp_path / "a.png").astype(int) - whole).mean() < 1.5
    with pytest.raises(InputError, match=r"memory ran out while .*a\.png"), opened(tmp_path / "a.png"):
        raise MemoryError
