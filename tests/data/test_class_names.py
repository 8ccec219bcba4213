"""Which names in a folder are classes, which are parts, and which are neither."""

import pytest

from neonish.data import DataWarning, load
from tests.data.samples import photos, pixels, save


def texts(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text("".join(f"a {name} came in {i}\t{i % 2}\n" for i in range(6)))
    return folder


@pytest.mark.parametrize(
    "names, classes",
    [
        (["invoice", "notice", "README", "LICENSE"], ["invoice", "notice"]),
        (["license_plates", "signs"], ["license_plates", "signs"]),
        (["bus", "car", "train"], ["bus", "car", "train"]),
        (["train/test", "train/train"], ["test", "train"]),
    ],
)
def test_a_file_for_each_class(tmp_path, names, classes):
    assert load(texts(tmp_path, *(f"{name}.txt" for name in names))).classes == classes


def test_text_files_called_train_and_test_are_parts(tmp_path):
    data = load(texts(tmp_path, "train.txt", "test.txt"), validation=0)
    assert (data.classes, data.train.ndata, data.test.ndata) == (["0", "1"], 6, 6)


@pytest.mark.parametrize(
    "names, message",
    [
        (["ham", "spam", "license"], "license.txt could be a class or a legal note"),
        (["BILL", "LETTER", "NOTICE"], "NOTICE.txt could be a class or a legal note"),
        (["bus", "test", "train"], "could be the training part, or a class like bus"),
        (["train_pos", "train_neg", "test_pos", "test_neg"], "files named for parts"),
        (["val/a", "test/a"], "no training part"),
    ],
)
def test_doubtful_names_are_refused(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        load(texts(tmp_path, *(f"{name}.txt" for name in names)))


def test_a_class_called_train_with_folders_of_its_own(tmp_path):
    for name in ("bus", "car", "train"):
        photos(tmp_path / "train" / name, 1, ["monday", "tuesday"])
    with pytest.raises(ValueError, match="move all classes into a new folder called train"):
        load(tmp_path / "train")
    assert load(tmp_path, validation=0).classes == ["bus", "car", "train"]


def test_unlabelled_images_beside_the_training_part_are_no_class(tmp_path):
    photos(photos(tmp_path, 1, ["test1"]) / "train")
    with pytest.warns(DataWarning, match="left out test1"):
        assert load(tmp_path).classes == ["cat", "dog"]


def test_a_lone_folder_called_train_does_not_hide_the_list_of_its_images(tmp_path):
    photos(tmp_path, 2, ["train"])
    (tmp_path / "labels.csv").write_text("file,label\ntrain/000.png,cat\ntrain/001.png,dog\n")
    assert load(tmp_path, validation=0).classes == ["cat", "dog"]


def test_one_logo_does_not_make_images_of_a_set_of_texts(tmp_path):
    texts(tmp_path, "ham/1.txt", "ham/notice_2.txt", "spam/1.txt", "spam/notice.txt")
    save(tmp_path / "ham/logo.png", pixels(0))
    with pytest.warns(DataWarning, match="left out ham/logo.png, which"):
        data = load(tmp_path, validation=0)
    assert (data.kind, data.train.ndata) == ("text", 4)
