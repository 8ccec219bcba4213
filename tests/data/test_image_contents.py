"""All that an image file shows reaches the model: its levels, its pages and its outline."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, features

from neonish.data import DataWarning, load, read_inputs
from tests.data.samples import PLAIN, as_bytes, everything, photos, pixels, save

RAMP = np.arange(64).reshape(8, 8)
COLOUR_RAMP = np.dstack([RAMP, RAMP * 64 + 1, RAMP.T * 1000])


def pair(folder, name, image, **options):
    """A data set that has this image, or these bytes, in each of two classes."""
    for path in (folder / "a" / name, folder / "b" / name):
        if isinstance(image, bytes):
            path.parent.mkdir(parents=True)
            path.write_bytes(image)
        else:
            save(path, image, **options)
    return folder


def first(folder, **options):
    return everything(load(folder, **PLAIN | options).train)[0][0]


def tiff(bits, photometric, content, samples=1, compression=1):
    tags = {256: 8, 257: 8, 258: bits, 259: compression, 262: photometric, 273: 8, 277: samples}
    tags |= {278: 8, 279: len(content)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(content))
    return start + content + struct.pack("<H", len(tags)) + entries + bytes(4)


def png48(values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def words(values):
    return values.astype("<u2").tobytes()


TWELVE_BITS = bytes.fromhex("".join(f"{value * 65:03x}" for value in RAMP.flat))
DEEP = {
    "12-in-16.png": ((RAMP * 65).astype(np.uint16), RAMP * 65 / 4096),
    "dim.png": ((RAMP * 6).astype(np.uint16), RAMP * 6 / 512),
    "12.tif": (tiff(12, 1, TWELVE_BITS), RAMP / 63),
    "white-is-zero.tif": (tiff(16, 0, words(RAMP * 1000)), 1 - RAMP * 1000 / 65535),
    "signed.tif": ((RAMP * 50 - 1000).astype(np.int32), (RAMP * 50 - 1000) / 4096),
    "float.tif": (RAMP.astype(np.float32) * 1.5, RAMP * 1.5 / 128),
    "colour.png": (png48(COLOUR_RAMP), COLOUR_RAMP / 65535),
    "colour.tif": (tiff(16, 2, words(COLOUR_RAMP), 3), COLOUR_RAMP / 65535),
    "deflated.tif": (tiff(16, 2, zlib.compress(words(COLOUR_RAMP)), 3, 8), COLOUR_RAMP / 65535),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_images_keep_their_levels(tmp_path, name):
    image, expected = DEEP[name]
    expected = np.atleast_3d(expected).transpose(2, 0, 1)
    assert_allclose(first(pair(tmp_path, name, image)), expected, rtol=2e-5, atol=1e-7)


def test_a_new_deep_image_is_on_the_scale_of_the_training_data(tmp_path):
    data = load(pair(tmp_path / "set", "1.png", DEEP["12-in-16.png"][0]), **PLAIN)
    path = save(tmp_path / "new.png", (RAMP * 100).astype(np.uint16))
    x, _ = everything(read_inputs(data.preprocessing, path, workers=1))
    assert_allclose(x[0, 0], RAMP * 100 / 4096, rtol=2e-5)


@pytest.mark.parametrize("ink, background", [(255, 128), (0, 255), (128, 255)])
def test_a_shape_on_a_transparent_background_stays_visible(tmp_path, ink, background):
    shape = np.eye(8, dtype=np.uint8) * 255
    image = np.dstack([np.full((8, 8, 3), ink, np.uint8), shape])
    assert_allclose(
        first(pair(tmp_path, "1.png", image))[0] * 255, np.where(shape, ink, background)
    )


@pytest.mark.parametrize("name", ["1.tif", "1.gif", "1.png"])
def test_several_frames_are_stacked_or_refused(tmp_path, name):
    pages = np.stack([RAMP, RAMP.T, RAMP[::-1]]).astype(np.uint8)
    others = list(map(Image.fromarray, pages[1:]))
    pair(tmp_path, name, pages[0], save_all=True, append_images=others)
    with pytest.raises(ValueError, match=r"has 3 pages or frames.*--frames 3"):
        load(tmp_path, **PLAIN)
    for count in (1, 3):
        assert_allclose(first(tmp_path, frames=count, channels=1) * 255, pages[:count], atol=1e-4)
    with pytest.raises(ValueError, match="only 3 of the 4 frames"):
        first(tmp_path, frames=4)


def test_a_thumbnail_is_no_page(tmp_path):
    small = Image.new("L", (2, 2))
    pair(tmp_path, "1.tif", pixels(0), save_all=True, append_images=[small], tiffinfo={254: 1})
    assert_array_equal(as_bytes(first(tmp_path)[None])[0], pixels(0))


def test_version_1_decodes_as_it_did(tmp_path):
    stored = load(photos(tmp_path / "set"), **PLAIN).preprocessing | {"version": 1}
    white = np.dstack([np.full((8, 8, 3), 255), np.eye(8) * 255]).astype(np.uint8)
    pages = {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}
    (tmp_path / "12.tif").write_bytes(DEEP["12.tif"][0])
    paths = [save(tmp_path / "1.png", white), save(tmp_path / "2.tif", pixels(0), **pages)]
    x = as_bytes(everything(read_inputs(stored, [*paths, tmp_path / "12.tif"]))[0])
    assert_array_equal(x[:2], [white[..., :3], pixels(0)])
    assert_array_equal(x[2, ..., 0], np.round(RAMP * 65 / 257))


@pytest.mark.parametrize("name", ["1.tga", "1.jp2", "1.pcx", "1.rgb", "1", "photo.php"])
def test_other_formats_and_names(tmp_path, name):
    options = {"format": "PNG"} if name in ("1", "photo.php") else {}
    x = first(pair(tmp_path, name, pixels(0), **options))
    assert_array_equal(as_bytes(x[None])[0], pixels(0))


@pytest.mark.skipif("avif" not in features.modules, reason="Pillow reads AVIF since 11.3")
def test_avif(tmp_path):
    assert_allclose(
        first(pair(tmp_path, "1.avif", Image.new("RGB", (8, 8), "white"))), 1, atol=0.02
    )


def test_a_photo_that_cannot_be_read_is_refused_unless_it_was_converted(tmp_path):
    (photos(tmp_path) / "cat/IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match=r"IMG_1.HEIC cannot be read.*convert"):
        load(tmp_path)
    save(tmp_path / "cat/IMG_1.jpg", pixels(99))
    with pytest.warns(DataWarning, match="left out cat/IMG_1.HEIC"):
        assert load(tmp_path, **PLAIN).train.ndata == 13


def test_an_odd_exif_block_stops_nothing(tmp_path):
    tags = struct.pack("<HHHI4sHHI4s", 2, 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72")  # 72 dpi as text
    turned = b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4)
    save(tmp_path / "a/1.png", np.rot90(pixels(0)), exif=turned)
    save(tmp_path / "b/1.png", pixels(0), exif=b"Exif\0\0" + bytes(32))
    assert_array_equal(as_bytes(everything(load(tmp_path, **PLAIN).train)[0]), [pixels(0)] * 2)


def test_crop_modes(tmp_path):
    wide = np.zeros((4, 8), np.uint8)
    wide[:, 2:6] = 255
    pair(tmp_path, "1.png", wide)
    options = {"image_size": 4, "resize": 4, "interpolation": "nearest", "standardize": (0.2, 1)}
    center, squash, border = (
        first(tmp_path, crop_mode=mode, **options)[0] + 0.2
        for mode in ("center", "squash", "border")
    )
    assert_allclose(center, 1, atol=1e-6)
    assert_allclose(squash, [[0, 1, 1, 0]] * 4, atol=1e-6)
    assert_allclose(border, [[0.2] * 4, [0, 1, 1, 0], [0, 1, 1, 0], [0.2] * 4], atol=1e-6)


def test_a_loop_over_held_out_images_gets_their_middle(tmp_path):
    held = load(photos(tmp_path), resize=8, image_size=4, validation=0.5).validation
    assert_array_equal(everything(held, epoch=1)[0], everything(held)[0])
