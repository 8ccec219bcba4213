"""A model gets new data as its training data was read and prepared, or refuses it."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from neonish.data import ArrayIterator, ImageRecordIter, load, pack, read_inputs
from neonish.data.matching import exportable
from neonish.layers import Affine, GeneralizedCost, LookupTable, RecurrentMean
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import Accuracy, CrossEntropyMulti, Softmax
from tests.data.samples import everything, photos, pixels

pytestmark = pytest.mark.usefixtures("cpu")
OLD = json.loads(Path(__file__).with_name("preprocessing-v1.json").read_text("utf-8"))
PEOPLE = (np.random.RandomState(0).randn(200, 2) * 10 + [170, 70]).round(2)
HEIGHTS = np.array(["short", "middle", "tall"])[np.digitize(PEOPLE[:, 0], [165, 175])]


def write(path, text, encoding="utf-8"):
    path.write_text(text, encoding)
    return path


def people(path, rows=slice(None), labels=HEIGHTS):
    pairs = zip(PEOPLE[rows], labels[rows], strict=True)
    return write(path, "height,weight,kind\n" + "".join(f"{a},{b},{c}\n" for (a, b), c in pairs))


def fitted(data, outputs, below=(), epochs=1):
    model = Model([*below, Affine(outputs, bias=True, activation=Softmax())])
    model.fit(data, GeneralizedCost(CrossEntropyMulti()), Adam(learning_rate=0.2), epochs)
    return model


@pytest.fixture
def model(tmp_path):
    """Of `people`, saved and loaded again."""
    data = load(people(tmp_path / "t.csv"), batch_size=16)
    fitted(data.train, 3, epochs=8).save_params(tmp_path / "run.h5")
    return Model(tmp_path / "run.h5")


def by_hand(model, x=PEOPLE):
    stored = model.metadata["preprocessing"]
    return model.get_outputs(((x - stored["mean"]) / stored["std"]).astype(np.float32))


def test_every_way_to_predict_scales_as_training_did(model, tmp_path):
    expected, stored = by_hand(model), model.metadata["preprocessing"]
    assert np.mean(np.array(model.metadata["classes"])[expected.argmax(1)] == HEIGHTS) > 0.9
    frame = {"weight": PEOPLE[:, 1], "note": ["x"] * 200, "Height": list(PEOPLE[:, 0])}
    others = load(people(tmp_path / "few.csv", slice(20))).preprocessing
    for given in (frame, read_inputs(stored, PEOPLE), read_inputs(others, tmp_path / "t.csv")):
        assert_allclose(model.get_outputs(given), expected, atol=1e-5)
    assert_allclose(model.get_outputs([[170, 70]]), by_hand(model, np.array([[170, 70]])), 1e-5)
    assert float(model.eval((frame, HEIGHTS), Accuracy())) > 0.9


@pytest.mark.parametrize("wrap", [np.asarray, ArrayIterator, lambda x: x[:1]])
def test_raw_floats_are_not_taken_for_prepared_ones(model, wrap):
    with pytest.raises(ValueError, match=r"look like raw.*read_inputs"):
        model.get_outputs(wrap(PEOPLE))


def test_prepared_rows_of_rare_indicators_are_not_taken_for_raw_ones(tmp_path):
    x = (np.random.RandomState(0).rand(300, 40) < 0.02).astype(np.float32)
    np.savez(tmp_path / "d.npz", x=x, y=np.arange(300) % 2)
    data = load(tmp_path / "d.npz")
    model, rows = fitted(data.train, 2), everything(data.train)[0]
    one_by_one = np.concatenate([model.get_outputs(row[None]) for row in rows])
    assert_allclose(one_by_one, model.get_outputs(data.train), atol=1e-5)


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_an_array_in_other_units_is_refused(model, factor):
    with pytest.raises(ValueError, match=r"has values from.*give them on that scale"):
        read_inputs(model.metadata["preprocessing"], PEOPLE * factor)


def test_another_load_gets_the_models_statistics_and_classes(model, tmp_path):
    rows = HEIGHTS != "middle"
    other = load(people(tmp_path / "new.csv", rows), validation=0)
    assert other.classes == ["short", "tall"] != model.metadata["classes"][:2]
    assert_allclose(model.get_outputs(other.train), by_hand(model)[rows], atol=1e-5)
    assert float(model.eval(other.train, Accuracy())) > 0.9
    before = json.dumps([model.metadata[key] for key in ("preprocessing", "classes")])
    model.fit(other.train, num_epochs=9)
    assert json.dumps([model.metadata[key] for key in ("preprocessing", "classes")]) == before


def test_other_classes_are_learnt_only_by_a_head_that_fits_them(model, tmp_path):
    other = load(people(tmp_path / "new.csv", labels=np.where(PEOPLE[:, 1] > 70, "up", "down")))
    for use in (lambda d: model.eval(d, Accuracy()), lambda d: model.fit(d, num_epochs=9)):
        with pytest.raises(ValueError, match="does not know: down, up"):
            use(other.train)
    assert model.metadata["classes"] == ["middle", "short", "tall"]
    tuned = Model([Affine(2, bias=True, activation=Softmax())], (2,))
    tuned.metadata = dict(model.metadata)
    tuned.fit(other.train, model.cost, Adam(), 1)
    assert tuned.metadata["classes"] == ["down", "up"]
    assert tuned.metadata["preprocessing"] == model.metadata["preprocessing"]


def test_classes_may_be_renamed(model, tmp_path):
    data = load(tmp_path / "t.csv")
    before = float(model.eval(data.validation, Accuracy()))
    model.metadata["classes"] = ["M", "S", "L"]
    assert float(model.eval(data.validation, Accuracy())) == before


def test_another_load_gets_the_models_vocabulary(tmp_path):
    def reviews(name, words):
        rows = [f"{word} film {i},{word}\n" for i, word in enumerate(words)]
        return load(write(tmp_path / name, "text,label\n" + "".join(rows)), validation=0)

    data, other = (
        reviews("a.csv", ["good", "bad"] * 8),
        reviews("b.csv", ["good", "good", "bad"] * 3),
    )
    assert data.preprocessing["vocabulary"] != other.preprocessing["vocabulary"]
    model = fitted(data.train, 2, [LookupTable(data.vocabulary_size, 4), RecurrentMean()], 15)
    assert float(model.eval(other.train, Accuracy())) == 1


def test_the_text_column_and_the_encoding_are_remembered(tmp_path):
    rows = "".join(f"{word} {i},a long review of it {i},{word}\n" for i, word in enumerate("жжюю"))
    path = write(tmp_path / "t.csv", "title,review,label\n" + rows, "cp1251")
    data = load(path, text_column="title", encoding="windows-1251", validation=0)
    expected = everything(data.train)[0].values
    assert data.classes == ["ж", "ю"] and expected[:, 0].tolist() == [2, 2, 3, 3]
    assert_array_equal(everything(read_inputs(data.preprocessing, path))[0].values, expected)
    assert_array_equal(everything(load(path, like=data.metadata).train)[0].values, expected)
    with pytest.raises(ValueError, match=r"no column 'title'.*--text-column"):
        read_inputs(data.preprocessing, write(tmp_path / "n.csv", "review\na review of it\n"))


@pytest.mark.parametrize(
    "trained, options, new, value",
    [
        ("1.500", {"decimal": ","}, "8.500", 8500),
        ("1,5", {}, "8.500", 8500),
        ("1.5", {}, "8,500", 8500),
        ("1,5", {}, "8.5", 8.5),
    ],
)
def test_the_decimal_mark_is_remembered(tmp_path, trained, options, new, value):
    path = write(tmp_path / "t.tsv", f"a\tlabel\n{trained}\tx\n2\ty\n")
    stored = load(path, validation=0, standardize="none", **options).preprocessing
    inputs = read_inputs(stored, write(tmp_path / "n.tsv", f"a\tlabel\n{new}\tx\n"))
    assert everything(inputs)[0].tolist() == [[value]]


@pytest.mark.parametrize("new", ["a\n1,5\n2,5\n", "1,5\n2,5\n"])
def test_a_lone_column_is_not_cut_at_its_decimal_commas(tmp_path, new):
    path = write(tmp_path / "t.csv", "a;label\n0,5;x\n2;y\n")
    stored = load(path, validation=0, standardize="none").preprocessing
    assert everything(read_inputs(stored, write(path, new)))[0].tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("row", ["7,x,1.5,2", "7,1.5,2", "1.5,2"])
def test_rows_without_a_header_are_matched_by_position(tmp_path, row):
    path = write(tmp_path / "t.csv", "who,y,a,b\n1,x,0,0\n2,z,1,1\n")
    stored = load(path, label="y", ignore="who", validation=0, standardize="none").preprocessing
    assert everything(read_inputs(stored, write(path, row)))[0].tolist() == [[1.5, 2]]
    with pytest.raises(ValueError, match="5 columns and the training table had 4"):
        read_inputs(stored, write(path, "1,2,3,4,5\n"))


IMAGES = np.stack([pixels(seed) for seed in range(12)])


@pytest.mark.parametrize("trained", [IMAGES, IMAGES / 255])
@pytest.mark.parametrize("given", [IMAGES, IMAGES / 255, IMAGES * 1.0, IMAGES.astype(int)])
def test_pixels_of_another_type_or_range_are_converted(tmp_path, trained, given):
    np.savez(tmp_path / "d.npz", x=trained, y=np.arange(12) % 2)
    np.save(tmp_path / "new.npy", given)
    data = load(tmp_path / "d.npz", validation=0)
    found = everything(read_inputs(data.preprocessing, tmp_path / "new.npy"))[0]
    assert_allclose(found, everything(data.train)[0], atol=1e-5)
    with pytest.raises(ValueError, match="pixels from -1 to 1"):
        read_inputs(data.preprocessing, IMAGES / 127.5 - 1)


@pytest.mark.parametrize("right, wrong", [(IMAGES / 255, IMAGES), (IMAGES, IMAGES / 255)])
def test_a_model_of_plain_arrays_knows_the_range_of_their_pixels(right, wrong):
    model = fitted((right, np.arange(12) % 2), 2)
    assert model.get_outputs(right).shape == (12, 2)
    with pytest.raises(ValueError, match=r"trained on values from 0 to.*by 255"):
        model.get_outputs(wrong)


def test_another_record_file_gets_the_models_statistics(tmp_path):
    for name, count in (("a", 6), ("b", 2)):
        pack(photos(tmp_path / name, count), tmp_path / f"{name}.h5")
    model = fitted(ImageRecordIter(tmp_path / "a.h5"), 2)
    found = model.get_outputs(ImageRecordIter(tmp_path / "b.h5"))
    assert_allclose(found, model.get_outputs(IMAGES[:4]), atol=1e-5)


def test_only_training_images_get_a_random_window(tmp_path):
    options = {"resize": 8, "image_size": 4, "standardize": "none"}
    data = load(photos(tmp_path), **options)
    assert not np.array_equal(everything(data.train, 0)[0].sum(), everything(data.train)[0].sum())
    for part in (data.validation, load(tmp_path, augment="none", **options).train):
        part.shuffle = False
        assert_array_equal(everything(part, 3)[0], everything(part)[0])


def test_nothing_private_is_exported(model, tmp_path):
    shared = exportable(model.metadata | {"run": {"data": str(tmp_path)}})
    assert shared.keys() == {"preprocessing", "classes"} and str(tmp_path) not in json.dumps(shared)


@pytest.mark.filterwarnings("ignore:.*texts were cut")
@pytest.mark.parametrize("case", OLD)
def test_version_1_gives_the_inputs_and_the_split_that_it_gave(tmp_path, case):
    old = OLD[case]
    x = everything(read_inputs(old["preprocessing"], write(tmp_path / "n.csv", old["new"])))[0]
    assert_allclose(getattr(x, "values", x), old["inputs"], atol=1e-6)
    data = load(write(tmp_path / "t.csv", old["train"]), like=old)
    assert data.preprocessing == old["preprocessing"]
    for again in (data, load(tmp_path / "t.csv", like=data.metadata)):
        part = again.validation
        assert [part.source_row(None, i) for i in range(part.ndata)] == old["validation_rows"]
