"""Images with masks: pairing the files, the meaning of their values, and moving both alike."""

import zlib

import numpy as np
import pytest
from PIL import Image

from neonish.data import ArrayIterator, limits, load, pack
from neonish.data.files import DataWarning

COLOURS = np.array([[0, 0, 0], [200, 0, 0], [0, 200, 0], [224, 224, 192]], np.uint8)


def scene(seed, size=(16, 20)):
    """Labels 0 to 2 with 3 for a strip that has none, and a noisy picture of them."""
    rng, labels = np.random.RandomState(seed), np.zeros(size, np.uint8)
    for label in (1, 2):
        top, left = (rng.randint(side * 2 // 3) for side in size)
        labels[top : top + size[0] // 3, left : left + size[1] // 3] = label
    image = (COLOURS[labels] + rng.randint(50, size=(*size, 3))).astype(np.uint8)
    labels[-2:] = 3
    return image, labels


def grey(*values, dtype=np.uint8):
    return lambda labels: Image.fromarray(np.array(values, dtype)[labels])


def palette(labels):
    mask, colours = grey(0, 1, 2, 255)(labels), np.zeros((256, 3), np.uint8)
    colours[[0, 1, 2, 255]] = COLOURS
    mask.putpalette(colours.tobytes())
    return mask


def colour(labels):
    return Image.fromarray(COLOURS[labels])


def own_palette(labels):
    """As a program that shrinks PNG files leaves it."""
    order = np.random.RandomState(zlib.crc32(labels)).permutation(4)
    mask = Image.fromarray(np.argsort(order).astype(np.uint8)[labels])
    mask.putpalette(COLOURS[order].tobytes())
    return mask


def write(root, as_mask=palette, seeds=range(6), image="images/{}.png", mask="masks/{}.png", **how):
    for seed in seeds:
        pixels, labels = scene(seed, **how)
        for name, picture in ((image, Image.fromarray(pixels)), (mask, as_mask(labels))):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            picture.save(root / name.format(seed))
    return root


def targets(iterator):
    return np.concatenate([t for _, t in iterator.batches()])


@pytest.mark.parametrize(
    ("as_mask", "options", "classes", "labels"),
    [
        (palette, {}, "0 1 2", [0, 1, 2, -1]),
        (palette, {"ignore_value": "none"}, "0 1 2 255", [0, 1, 2, 3]),
        (grey(0, 1, 2, 255), {}, "0 1 2", [0, 1, 2, -1]),
        (grey(1, 2, 3, 0), {"ignore_value": 0}, "1 2 3", [0, 1, 2, -1]),
        (grey(0, 255, 255, 0), {}, "0 255", [0, 1, 1, 0]),
        (grey(0, 1, 1, 0, dtype=bool), {}, "0 255", [0, 1, 1, 0]),
        (grey(0, 255, 255, 128), {"ignore_value": "128"}, "0 255", [0, 1, 1, -1]),
        (grey(0, 300, 999, 0, dtype=np.uint16), {}, "0 300 999", [0, 1, 2, 0]),
        (grey(3, 250, 140, 90), {"mask_threshold": 128}, "0 255", [0, 1, 1, 0]),
        (lambda x: grey(0, 1, 2, 0)(x).convert("RGB"), {}, "0 1 2", [0, 1, 2, 0]),
        (colour, {"ignore_value": "#E0E0C0"}, "#000000 #00c800 #c80000", [0, 2, 1, -1]),
        (own_palette, {}, "#000000 #00c800 #c80000 #e0e0c0", [0, 2, 1, 3]),
    ],
)
def test_the_values_become_classes(tmp_path, as_mask, options, classes, labels):
    data = load(write(tmp_path, as_mask), validation=0, **options)
    assert (data.classes, data.shape, data.has_masks) == (classes.split(), (3, 16, 20), True)
    wanted = np.array(labels)[[scene(seed)[1] for seed in range(6)]]
    np.testing.assert_array_equal(targets(data.train), wanted)
    again = load(tmp_path, like=data.metadata, validation=0)
    np.testing.assert_array_equal(targets(again.train), wanted)


def smoothed(labels):
    mask = grey(0, 255, 255, 0)(labels)
    return mask.rotate(zlib.crc32(labels) % 40 + 3, Image.Resampling.BILINEAR)


def recoloured(labels):
    mask = grey(0, 1, 1, 0)(labels)
    mask.putpalette([0, 0, 0, 200, zlib.crc32(labels) % 200, 0])
    return mask


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"as_mask": grey(0, 128, 255, 0)}, "0, 128, 255. Give --ignore-value 255"),
        ({"as_mask": grey(0, 0, 0, 0)}, "only the values 0, which are not two classes"),
        ({"as_mask": smoothed}, "edges were smoothed.*--mask-threshold"),
        ({"as_mask": recoloured}, "one colour in .*png and another in .*--mask-colors"),
        ({"as_mask": grey(0, 255, 0, 0), "mask": "masks/{}.jpg"}, "JPEG has blurred.*0.jpg"),
        ({"as_mask": lambda x: palette(x.T)}, r"0.png is 16 wide and 20 high, but .*0.png"),
    ],
)
def test_masks_whose_meaning_is_unclear_are_refused(tmp_path, how, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, **how))


def test_255_is_not_ignored_where_it_may_be_what_other_masks_call_1(tmp_path):
    write(write(tmp_path, grey(0, 1, 1, 0)), grey(0, 255, 255, 0), seeds=[7])
    with pytest.raises(ValueError, match="--mask-threshold 1"):
        load(tmp_path)
    assert targets(load(tmp_path, mask_threshold=1, validation=0).train).any((1, 2)).all()


def test_a_file_without_its_partner_is_named(tmp_path):
    write(tmp_path)
    (tmp_path / "images/2.png").unlink()
    with pytest.warns(DataWarning, match="left out 2.png"):
        load(tmp_path)
    (tmp_path / "masks/4.png").unlink()
    with pytest.raises(ValueError, match=r"no mask for 4\.png"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("PART/images/{}.jpg", "PART/masks/{}_mask.png"),
        ("images/PART/img{}.png", "labels/PART/mask{}.png"),
        ("PART_images/{}.png", "PART_masks/{}.tif"),
        ("PART/{}.png", "PART_masks/{}.png"),
    ],
)
def test_the_usual_layouts_of_parts(tmp_path, image, mask):
    for part, seeds in (("train", range(5)), ("val", range(5, 7))):
        write(tmp_path, palette, seeds, *(name.replace("PART", part) for name in (image, mask)))
    data = load(tmp_path)
    assert (data.train.ndata, data.validation.ndata) == (5, 2)
    np.testing.assert_array_equal(targets(data.validation)[1] == 2, scene(6)[1] == 2)


def test_masks_in_any_folder_and_in_arrays(tmp_path):
    write(tmp_path, image="a/{}.png", mask="a/drawn/{}.png")
    wanted = targets(load(tmp_path / "a", masks=tmp_path / "a/drawn", validation=0).train)
    x, y = map(np.stack, zip(*map(scene, range(6)), strict=True))
    np.savez(tmp_path / "a.npz", x=x, y=np.where(y == 3, 255, y).astype(np.uint8))
    np.testing.assert_array_equal(targets(load(tmp_path / "a.npz", validation=0).train), wanted)
    assert load(tmp_path / "a.npz", regression=True).classes is None


def test_what_does_not_suit_masks_is_refused(tmp_path):
    data = load(write(tmp_path / "old"))
    with pytest.raises(ValueError, match=r"0\.png has 7, and the model knows only"):
        load(write(tmp_path / "new", grey(0, 1, 7, 0)), like=data.metadata)
    with pytest.raises(ValueError, match="colours of its own"):
        load(write(tmp_path / "other", own_palette), like=data.metadata)
    with pytest.raises(ValueError, match="not like the masks' values, 0, 1, 2, 255"):
        load(tmp_path / "old", ignore_value="#e0e0c0")
    with pytest.raises(ValueError, match="give --image-size"):
        load(tmp_path / "old", resize=32)
    with pytest.raises(ValueError, match="has masks"):
        pack(tmp_path / "old", tmp_path / "packed.h5")
    with pytest.raises(ValueError, match="ignore_value is for masks"):
        load("digits", ignore_value=255)


@pytest.mark.parametrize("cached_bytes", [0, limits.CACHED_BYTES])
def test_resizing_and_augmentation_move_image_and_mask_alike(tmp_path, monkeypatch, cached_bytes):
    monkeypatch.setattr(limits, "CACHED_BYTES", cached_bytes)
    write(tmp_path, size=(60, 90))
    write(tmp_path, seeds=[7, 8], size=(75, 50))
    augment = "flip,pad=6,rotate=30,crop=0.7"
    data = load(tmp_path, image_size=48, augment=augment, standardize="none", validation=0)
    for epoch in (None, 0, 1):
        ((x, t),) = data.train.batches(epoch)
        seen = np.where(x[:, 0] > 0.5, 1, np.where(x[:, 1] > 0.5, 2, 0))
        assert (seen == t)[t >= 0].mean() > 0.98 and (seen == t)[t > 0].mean() > 0.95
        assert np.unique(t).tolist() == [-1, 0, 1, 2]
        assert epoch is None or (t[x.max(1) == 0] == -1).mean() > 0.99  # beyond the image


@pytest.mark.parametrize("augment", ["flip,shift=2", "pad=2", "rotate=40,crop=0.6"])
def test_augmentation_moves_the_targets_of_arrays(augment):
    rng = np.random.RandomState(0)
    x, labels = rng.rand(8, 2, 9, 7).astype("f"), rng.choice([0, 4], (8, 9, 7))
    ((moved, t),) = ArrayIterator(x, x.copy(), make_onehot=False, augment=augment).batches(0)
    np.testing.assert_array_equal(t, moved)
    assert (moved != x).any()
    ((_, t),) = ArrayIterator(x, labels, 5, augment=augment).batches(0)
    ((_, floats),) = ArrayIterator(x, labels * 1.0, make_onehot=False, augment=augment).batches(0)
    assert set(np.unique(t)) - {-1} == {0, 4} and (t != labels).any()
    np.testing.assert_array_equal(np.maximum(t, 0), floats)


def test_targets_that_cannot_follow_are_refused():
    x = np.zeros((4, 1, 8, 8), "f")
    for t in (np.zeros((4, 1, 16, 16)), np.zeros((4, 64))):
        with pytest.raises(ValueError, match="cannot move with them"):
            ArrayIterator(x, t, make_onehot=False, augment="flip")
        ArrayIterator(x, t, make_onehot=False, augment="jitter")
