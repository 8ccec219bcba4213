"""A published model as its users call it and hand it on, with the mistakes that they make."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neonish import Sequences
from neonish.data import DataWarning, load
from neonish.layers import GeneralizedCost
from neonish.models import (
    Model,
    add_lora,
    load_lora,
    pretrained,
    save_lora,
    save_pretrained,
    tokenizer_of,
)
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti
from tests.conftest import start_default
from tests.finetuning.samples import reviews
from tests.finetuning.test_fine_tuning import fine_tuned, published, run, table
from tests.pretrained import tiny
from tests.pretrained.tiny import IDS, LENGTHS, transformers
from tests.runs.test_cli import neonish

TEXTS = ["a very good film", "bad", "the plot was so bad and the film is quite good"]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, cpu):
    monkeypatch.chdir(tmp_path)


def logits_of(reference, tokenizer, *texts, **options):
    options |= {"padding": True, "return_token_type_ids": True, "return_tensors": "pt"}
    return reference(**tokenizer(*texts, **options)).logits.detach()


def test_a_published_classifier_predicts_texts():
    reference, tokenizer = published("BertForSequenceClassification", id2label={0: "n", 1: "y"})
    model, expected = pretrained("base"), logits_of(reference, tokenizer, TEXTS).softmax(1)
    for given in (TEXTS, pd.Series(TEXTS), iter(TEXTS), Path(table({"text": TEXTS}))):
        tiny.assert_close(model.predict(given).probabilities, expected)
    assert model.predict(TEXTS[0]).classes == ["n", "y"]
    ids = np.resize(IDS, (2, 20))
    assert model.predict(ids).probabilities.shape == (2, 2)


def test_a_published_classifier_prepares_images_as_its_processor_does():
    reference = tiny.write("base", "ViTForImageClassification", image_size=8, num_labels=3)
    settings = {"size": 8, "image_mean": [0.2, 0.4, 0.6], "image_std": [0.1, 0.2, 0.3]}
    Path("base/preprocessor_config.json").write_text(json.dumps(settings))
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    image.save("photo.png")
    prepared = transformers.ViTImageProcessorPil(**settings)(image, return_tensors="pt")
    model, expected = pretrained("base"), reference(**prepared).logits.detach().softmax(1)
    for given in (image, "photo.png", [Path("photo.png")], pixels, prepared.pixel_values.numpy()):
        tiny.assert_close(model.predict(given).probabilities, expected)


@pytest.mark.parametrize("kind", ["texts", "images"])
def test_eval_prepares_data_for_a_published_classifier_as_predict_does(kind):
    names, labels = {"id2label": {0: "y", 1: "n"}}, [0, 1, 0, 1]
    if kind == "texts":
        published("BertForSequenceClassification", **names)
        raw = ["a good film", "so bad", "the plot was good", "very bad plot"]
        data = table({"text": raw, "label": list("ynyn")})
    else:
        tiny.write("base", "ViTForImageClassification", image_size=8, **names)
        data, raw = "photos", [Path(f"photos/{name}/{i}.png") for i, name in enumerate("ynyn")]
        for i, path in enumerate(raw):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(
                np.random.default_rng(i).integers(256, size=(8, 8, 3), dtype="u1")
            ).save(path)
    (model := pretrained("base")).save_params("run.h5")
    expected = -np.log(model.predict(raw).probabilities[range(4), labels]).mean()
    assert run("eval", "run.h5", "--data", data)["log_loss"] == pytest.approx(expected, 1e-4)


def test_predict_follows_a_fit_on_bare_pixels():
    tiny.write("base", "ViTForImageClassification", image_size=8, num_labels=3)
    pixels = np.random.default_rng(0).integers(256, size=(4, 3, 8, 8), dtype=np.uint8)
    model = pretrained("base", softmax=True)
    model.predict(pixels[0].transpose(1, 2, 0))
    model.fit((pixels, np.arange(4) % 3), GeneralizedCost(CrossEntropyMulti()), Adam(), 1)
    tiny.assert_close(model.predict(pixels).probabilities, model.get_outputs(pixels))


def test_a_published_cross_encoder_scores_pairs():
    reference, tokenizer = published("BertForSequenceClassification", num_labels=1)
    model, expected = pretrained("base"), logits_of(reference, tokenizer, TEXTS, TEXTS[::-1])
    tiny.assert_close(model.predict(PAIRS).values, expected)
    tiny.assert_close(model.predict(PAIRS[0]).values, expected[:1])
    tiny.assert_close(
        model.predict(pd.DataFrame(PAIRS, None, ["query", "passage"])).values, expected
    )
    named = model.predict(pd.DataFrame(PAIRS, None, ["a", "b"]), text_column="a", pair_column="b")
    tiny.assert_close(named.values, expected)


def test_outputs_that_do_not_compete_get_no_softmax():
    kind = {"problem_type": "multi_label_classification", "id2label": {0: "x", 1: "y"}}
    reference, tokenizer = published("BertForSequenceClassification", **kind)
    found = pretrained("base").predict(TEXTS)
    tiny.assert_close(found.values, logits_of(reference, tokenizer, TEXTS))


def test_input_that_would_give_wrong_outputs_is_named():
    published("BertModel")
    model, x = pretrained("base"), Sequences(IDS, LENGTHS)
    for given, complaint in [
        ((x, np.ones_like(IDS)), "its token types would be ignored"),
        (IDS[0], r"token ids are \(N, T\), not \(7,\)"),
        ({"input_ids": IDS}, "in place of a tokenizer's dict"),
        (TEXTS, "takes token ids"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            model.get_outputs(given)
    padded = np.where(np.arange(7) < LENGTHS[:, None], IDS, 0)
    for given in (padded, [padded, np.zeros_like(IDS)]):
        with pytest.warns(DataWarning, match="end in the pad id 0"):
            model.get_outputs(given)
    with pytest.raises(ValueError, match="needs a head for whole texts"):
        model.predict(TEXTS)
    with pytest.raises(TypeError, match="takes a model from pretrained"):
        tokenizer_of("base")


def test_a_head_of_one_output_has_no_softmax():
    published("BertModel")
    assert np.ptp(pretrained("base", classes=1).get_outputs(IDS)) > 0
    with pytest.raises(ValueError, match="always 1"):
        pretrained("base", classes=1, softmax=True)


@pytest.mark.filterwarnings("ignore:.*texts were cut")
def test_exports_keep_the_length_limit_and_the_names_of_the_classes():
    published("BertModel")
    fine_tuned(table(reviews(20)), "--lora", 2, "--max-length", 6, "-e", 1, "-s", "run.h5")
    expected = Model("run.h5").predict(TEXTS).probabilities
    for kind in ("transformers", "peft"):
        assert neonish("export", "run.h5", kind, "--format", kind)[0] == 0
    start_default("cpu")
    merged = transformers.AutoModelForSequenceClassification.from_pretrained("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("transformers")
    tiny.assert_close(expected, logits_of(merged, tokenizer, TEXTS, truncation=True).softmax(1))
    tiny.assert_close(pretrained("transformers").predict(TEXTS).probabilities, expected)

    assert json.loads(Path("peft/id2label.json").read_text()) == {"0": "bad", "1": "good"}
    found = load_lora(pretrained("base", classes=2), "peft").predict(TEXTS[:2])
    assert found.classes == ["bad", "good"]
    tiny.assert_close(found.probabilities, expected[:2])


def test_a_folder_never_mixes_two_models(tmp_path, monkeypatch):
    published("LlamaForCausalLM")
    model = pretrained("base")
    save_pretrained(model, "base")
    tiny.write("other", "GPT2LMHeadModel")
    with pytest.raises(FileExistsError, match=r"chat_template\.jinja"):
        save_pretrained(pretrained("other"), "base")
    with pytest.raises(FileExistsError, match="base holds a model"):
        save_lora(add_lora(model), "base")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save_lora(model, "~/adapter")
    assert (tmp_path / "home/adapter/adapter_config.json").exists()


@pytest.mark.parametrize("flags", [("--pretrained", "base"), ("--model", "gru")])
@pytest.mark.filterwarnings("ignore:.*texts are empty")
def test_an_empty_text_keeps_its_row(flags):
    published("BertModel")
    columns = reviews(20)
    columns["text"][3] = ""
    with pytest.warns(DataWarning, match="1 of 20 texts are empty.*line 5"):
        assert load(table(columns), validation=0).train.ndata == 20
    trained = run("train", *flags, "--data", "data.csv", "-e", 1, "-s", "run.h5", "--no-audit")
    assert np.isfinite(trained["costs"]).all()
    texts = ["good", "", "bad", ""]
    rows = run("predict", "run.h5", table({"text": texts}, "new.csv"))
    expected = Model("run.h5").predict(texts).probabilities.max(1)
    np.testing.assert_allclose([row["probability"] for row in rows], expected, 1e-5)
