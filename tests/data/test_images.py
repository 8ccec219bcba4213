import json
import shutil
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from neonish.data import DataWarning, decode, decoders, limits, load, read_inputs
from neonish.data.labels import split
from tests.data.samples import (
    PLAIN,
    allocating_under,
    as_bytes,
    everything,
    photos,
    pixels,
    save,
    write_signs,
)

COLOUR = pixels(0, 6, 8)
GREY = COLOUR[..., 0]
GREY_AS_COLOUR = np.stack([GREY] * 3, axis=-1)


def turned(orientation, undo):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return Image.fromarray(COLOUR).transpose(undo), {"exif": exif}


FORMS = {
    "grey.png": (GREY, {}, GREY_AS_COLOUR),
    "grey16.png": (GREY.astype(np.uint16) * 257, {}, GREY_AS_COLOUR),
    "grey16.tif": (GREY.astype(np.uint16) * 257, {}, GREY_AS_COLOUR),
    "float.tif": (GREY.astype(np.float32) / 255, {}, GREY_AS_COLOUR),
    "palette.gif": (Image.fromarray(COLOUR).quantize(), {}, COLOUR),
    "opaque.png": (Image.fromarray(COLOUR).convert("RGBA"), {}, COLOUR),
    "clear.png": (np.dstack([COLOUR, 0 * GREY]), {}, np.full_like(COLOUR, 255)),
    "cmyk.tif": (Image.fromarray(COLOUR).convert("CMYK"), {}, COLOUR),
    "UPPER.BMP": (COLOUR, {}, COLOUR),
    "misnamed.jpg": (COLOUR, {"format": "PNG"}, COLOUR),
    "lossless.webp": (COLOUR, {"lossless": True}, COLOUR),
    "turned.png": (*turned(6, Image.Transpose.ROTATE_90), COLOUR),
    "turned.tif": (*turned(8, Image.Transpose.ROTATE_270), COLOUR),
    "mirrored.png": (*turned(2, Image.Transpose.FLIP_LEFT_RIGHT), COLOUR),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_an_image_reads_like_the_clean_one(tmp_path, name):
    image, options, expected = FORMS[name]
    save(tmp_path / "a" / name, image, **options)
    save(tmp_path / "b" / "clean.png", COLOUR)
    assert_array_equal(as_bytes(everything(load(tmp_path, **PLAIN).train)[0]), [expected, COLOUR])


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_large_jpeg_from_a_turned_camera(tmp_path, mode):
    upright = np.zeros((256, 128, 3), np.uint8)
    upright[:128, :, 0] = upright[128:, :, 2] = 255
    image = Image.fromarray(np.rot90(upright)).convert(mode)
    path = save(tmp_path / "a.jpg", image, **turned(6, 0)[1])
    assert decode.probe(decode.Picture(str(path))) == (3, 256, 128)
    planes = decode.decode(decode.Picture(str(path)), decode.Geometry(3, 8, 4))
    ends = np.frombuffer(planes, np.uint8).reshape(3, 8, 4)[:, [0, -1], 0].T
    assert_allclose(ends, [[255, 0, 0], [0, 0, 255]], atol=4)


def test_strays_are_named_and_clutter_is_not(tmp_path):
    photos(tmp_path, 2, [unicodedata.normalize("NFD", "café"), "猫"])
    for name in (".DS_Store", "猫/._000.png", "猫/Thumbs.db", "猫/notes.docx", "__MACOSX/x.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    with pytest.warns(DataWarning, match=r"left out 猫/notes.docx,") as caught:
        data = load(tmp_path, **PLAIN)
    assert (data.classes, data.train.ndata, len(caught)) == (["café", "猫"], 4, 1)


def test_a_log_among_the_classes_is_not_taken_for_the_training_data(tmp_path):
    (photos(tmp_path) / "train_log.csv").write_text("cost,epoch\n0.5,0\n0.4,1\n")
    with pytest.warns(DataWarning, match="left out train_log.csv"):
        assert load(tmp_path).classes == ["cat", "dog"]


def test_parts_share_their_classes_and_train_can_be_a_class(tmp_path):
    photos(tmp_path / "train", 3, ["car", "ship", "train"])
    for seed, name in enumerate(["ship", "train"], start=100):
        save(tmp_path / "Val" / name / "0.png", pixels(seed))
    data = load(tmp_path)
    assert (data.classes, data.train.ndata, data.test) == (["car", "ship", "train"], 9, None)
    assert everything(data.validation)[1].tolist() == [1, 2]


def test_mixed_sizes_are_stretched_or_cut(tmp_path):
    wide = np.zeros((10, 30, 3), np.uint8)
    wide[:, 8:22] = 255
    save(photos(tmp_path, 1) / "cat" / "000.png", wide)
    assert load(tmp_path, **PLAIN).shape == (3, 64, 64)
    assert load(tmp_path, fallback_size=20, channels=1, **PLAIN).shape == (1, 20, 20)
    stretched = everything(load(tmp_path, image_size="4x6", **PLAIN).train)[0]
    assert stretched.shape == (2, 3, 4, 6) and stretched[0].min() == 0
    middle = everything(load(tmp_path, image_size=4, resize=5, **PLAIN).train)[0]
    assert_allclose(middle[0], np.ones((3, 4, 4)))


def test_standardising_is_fitted_on_training_data_and_applied_to_new_files(tmp_path):
    data = load(photos(tmp_path), validation=0.5)
    x, _ = everything(data.train)
    assert_allclose([x.mean((0, 2, 3)), x.std((0, 2, 3))], [[0] * 3, [1] * 3], atol=1e-5)
    stored = json.loads(json.dumps(data.preprocessing))
    inputs = read_inputs(stored, [tmp_path / "cat", tmp_path / "dog" / "005.png"])
    assert inputs.names[-2:] == [str(tmp_path / "cat/005.png"), str(tmp_path / "dog/005.png")]
    expected = (pixels(11) / 255 - stored["mean"]) / stored["std"]
    assert_allclose(everything(inputs)[0][-1].transpose(1, 2, 0), expected, atol=1e-5)
    each, _ = everything(load(tmp_path, standardize="image").train)
    assert_allclose(each.std((1, 2, 3)), 1, atol=1e-5)


def test_augmentation_can_be_chosen_after_loading(tmp_path):
    data = load(photos(tmp_path), augment="flip").train
    data.augment("shift=2")
    expected = load(tmp_path, augment="shift=2").train
    assert_array_equal(everything(data, 0)[0], everything(expected, 0)[0])


def test_gtsrb_is_cut_to_its_boxes_and_split_by_track(tmp_path):
    data = load(
        "gtsrb", write_signs(tmp_path), image_size=(4, 6), standardize="none", validation=0.25
    )
    train, held = (as_bytes(everything(part)[0]) for part in (data.train, data.validation))
    tracks = [{tuple(image[0, 0]) for image in images} for images in (train, held)]
    assert [len(found) for found in tracks] == [6, 2] and not tracks[0] & tracks[1]
    x, t = everything(data.test)
    assert_array_equal(as_bytes(x)[0], pixels(9)[2:6, 1:7])
    assert t.tolist() == [1] and load(tmp_path / "GTSRB").shape == (3, 48, 48)


def test_new_images_get_their_boxes_from_a_list_nearby_or_an_error(tmp_path):
    data = load("gtsrb", write_signs(tmp_path), validation=0)
    first = tmp_path / "GTSRB/Final_Training/Images/00000/00000_00000.ppm"
    x = everything(read_inputs(data.preprocessing, first))[0]
    assert_array_equal(x[0], everything(data.train)[0][0])
    alone = shutil.copy(first, tmp_path / "alone.ppm")
    for raw in (alone, alone.read_bytes()):
        with pytest.raises(ValueError, match=r"no list nearby has one for.*--no-boxes"):
            read_inputs(data.preprocessing, raw)
        assert read_inputs(data.preprocessing, raw, boxes=False).ndata == 1


def test_a_list_without_a_header_and_with_windows_paths(tmp_path):
    (photos(tmp_path, 2) / "list.csv").write_text("dog\\001.png,wolf\ncat/000.png,lion\n")
    data = load(tmp_path / "list.csv", **PLAIN)
    x, t = everything(data.train)
    assert_array_equal(as_bytes(x), [pixels(3), pixels(0)])
    assert [data.classes[label] for label in t] == ["wolf", "lion"]
    (tmp_path / "cat/000.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"line 2.*cat/000.png"):
        load(tmp_path / "list.csv")


def test_groups_from_file_names(tmp_path):
    data = load(photos(tmp_path, 30), group=r"^(\d\d)", validation=0.34)
    assert (data.train.ndata, data.validation.ndata) == (40, 20)


@pytest.mark.parametrize("share", [0.05, 0.2, 0.5])
def test_the_split_keeps_the_share_of_each_class_and_leaves_it_in_training(share):
    labels = np.repeat(np.arange(42), [1, 400, *[7] * 40])
    train, held = split(len(labels), share, labels)
    assert sorted([*train, *held]) == list(range(len(labels))) and len(set(labels[train])) == 42
    assert (
        np.abs(np.bincount(labels[held], minlength=42) - share * np.bincount(labels)).max() <= 1.5
    )
    assert abs(len(held) - share * len(labels)) <= 1


def test_streaming_with_any_workers_gives_the_batches_of_the_cache(tmp_path, monkeypatch):
    options = {"augment": "flip,pad=1", "batch_size": 4, "image_size": 5, "resize": 6}
    expected, _ = everything(load(photos(tmp_path), **options).train, 0)
    monkeypatch.setattr(limits, "CACHED_BYTES", 0)
    for workers in (0, 1, 2):
        assert_array_equal(
            everything(load(tmp_path, workers=workers, **options).train, 0)[0], expected
        )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_image_is_named(tmp_path, workers):
    path = photos(tmp_path) / "dog" / "003.png"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"dog/003.png cannot be read: .*truncated"):
        load(tmp_path, workers=workers)


def test_no_memory_is_taken_for_a_chunk_that_is_only_declared(tmp_path):
    path = save(tmp_path / "a.png", pixels(0))
    content = path.read_bytes()
    length_at = content.index(b"IDAT") - 4
    path.write_bytes(content[:length_at] + b"\x40" + content[length_at + 1 :])  # 1 GiB more
    with allocating_under(1 << 26):
        planes = decode.decode(decode.Picture(str(path)), decode.Geometry(3, 8, 8))
    assert planes == pixels(0).transpose(2, 0, 1).tobytes()


def test_a_decoder_that_dies_is_reported_and_replaced(tmp_path):
    decoders.stop_idle()
    load(photos(tmp_path), workers=1)
    decoders._idle[0].process.kill()
    with pytest.raises(OSError, match=r"decoded .*cat/000.png ended with status -9"):
        load(tmp_path, workers=1)
    assert load(tmp_path, workers=1).train.ndata == 10


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    (photos(tmp_path) / "cat" / "huge.ppm").write_bytes(b"P6 %d %d 255 " % (side, side))
    with pytest.raises(ValueError, match=r"huge.ppm .* limit of 80,000,000 pixels"):
        load(tmp_path)
