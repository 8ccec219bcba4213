"""`neonish train --pretrained` and `fine_tune`, on tiny models that transformers has written."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neonish.data import load, read_inputs
from neonish.models import Model, fine_tune, image_options, pretrained, text_options, train
from neonish.models.finetune import freeze, model_for
from neonish.models.hub import PretrainedInfo
from neonish.models.recipes import cost_for, fine_tuning_batch_size, fine_tuning_recipe
from neonish.optimizers import AdamW
from tests.conftest import start_default
from tests.distributed.jobs import run_ranks
from tests.finetuning import samples
from tests.finetuning.samples import chat, reviews, write_lines
from tests.pretrained import tiny
from tests.pretrained.tiny import torch, transformers
from tests.runs.test_cli import neonish, state

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def published(kind, **settings):
    """Writes the folder `base`, and returns transformers' model and tokenizer."""
    model = tiny.write("base", kind, **{"num_hidden_layers": 1} | settings)
    is_bert = "Bert" in kind
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=samples.library_tokenizer(bert=is_bert),
        pad_token="[PAD]",
        eos_token="<end>",
        chat_template=None if is_bert else samples.TEMPLATE,
    )
    tokenizer.save_pretrained("base")
    return model, tokenizer


def run(*arguments):
    status, out, err = neonish(*arguments, "-b", "cpu", "--json")
    assert status == 0, err
    start_default("cpu")  # in place of the command's
    return json.loads(out)


def fine_tuned(data, *flags):
    return run("train", "--pretrained", "base", "--data", data, "-r", 0, "--no-audit", *flags)


def table(columns, path="data.csv"):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def onnx_outputs(*arrays):
    session = pytest.importorskip("onnxruntime").InferenceSession("run.onnx")
    kinds = {"tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(float)": np.float32}
    given = zip(session.get_inputs(), arrays, strict=True)
    return session.run(None, {one.name: x.astype(kinds[one.type]) for one, x in given})[0]


def test_a_classifier_is_learned_and_needs_nothing_but_its_checkpoint(cpu):
    published("BertModel", **NO_DROPOUT)
    trained = fine_tuned(table(reviews(200)), "-e", 6, "--lr", 0.01, "-s", "run.h5")
    assert trained["results"]["accuracy"] > 0.95
    shutil.rmtree("base")

    new = reviews(40, longest=18, seed=1)
    found = Model("run.h5").predict(new["text"])
    assert np.mean(found.labels == new["label"]) > 0.9
    alone = [Model("run.h5").predict(text).probabilities[0] for text in new["text"][:2]]
    np.testing.assert_allclose(found.probabilities[:2], alone, atol=1e-5)
    rows = run("predict", "run.h5", table(new, "new.csv"))
    assert [row["label"] for row in rows] == found.labels.tolist()
    scored = run("eval", "run.h5", "--data", "new.csv")
    assert scored["accuracy"] == pytest.approx(np.mean(found.labels == new["label"]))
    assert run("eval", "run.h5")["accuracy"] == trained["results"]["accuracy"]


def test_pairs_with_a_real_target_are_predicted_and_exported_in_its_units(cpu):
    published("BertModel", **NO_DROPOUT)
    first, second = reviews(160, longest=7), reviews(160, longest=7, seed=1)
    score = [5000 + 100.5 * (label == "good") for label in second["label"]]  # only types tell
    columns = {"sentence1": first["text"], "sentence2": second["text"], "score": score}
    flags = "--label", "score", "-e", 25, "--lr", 0.01, "-s", "run.h5"
    assert fine_tuned(table(columns), *flags)["results"]["rmse"] < 25  # their deviation is 50

    model = Model("run.h5")
    pairs = [("a good film was so", "a bad plot"), ("a bad plot", "a good film was so")]
    values = model.predict(pairs).values
    np.testing.assert_allclose(values[:, 0], [5000, 5100], atol=30)
    (((x, types), _),) = read_inputs(model.metadata["preprocessing"], pairs).batches()
    assert neonish("export", "run.h5", "run.onnx", "--input-shape", x.values.shape[1])[0] == 0
    np.testing.assert_allclose(onnx_outputs(x.values, types, x.lengths), values, 1e-5)


def test_the_costs_of_an_epoch_are_those_of_transformers(backend):
    """On pairs, with the same batches and recipe; each side tokenizes the texts itself."""
    reference, tokenizer = published("BertForSequenceClassification", **NO_DROPOUT)
    first, second = reviews(20, longest=7), reviews(20, longest=7, seed=1)
    columns = {"premise": first["text"], "hypothesis": second["text"], "label": first["label"]}
    data = load(columns, validation=0, batch_size=8, **text_options("base"))
    model = pretrained("base", softmax=True, input_shape=data.shape)
    costs = model.fit(data.train, cost_for(data), AdamW(0.01), 1).costs

    optimizer, expected = torch.optim.AdamW(reference.parameters(), 0.01), []
    for rows in np.split([data.train.source_row(0, place) for place in range(20)], [8, 16]):
        a, b, labels = ([column[row] for row in rows] for column in columns.values())
        inputs = tokenizer(a, b, padding=True, return_token_type_ids=True, return_tensors="pt")
        loss = reference(**inputs, labels=torch.tensor([int(x == "good") for x in labels])).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(costs, expected, 1e-3)


def test_a_resumed_run_ends_as_an_unbroken_one_without_the_repository(cpu):
    published("DistilBertModel", n_layers=1)
    flags = table(reviews(40)), "--schedule", "constant", "--max-length", 19, "--lora", 2
    whole = fine_tuned(*flags, "-e", 2, "-s", "whole.h5")
    fine_tuned(*flags, "-e", 1, "-s", "run.h5")
    shutil.rmtree("base")
    resumed = run("train", "-s", "run.h5", "--resume", "-e", 2, "--no-audit")
    assert resumed["costs"] == whole["costs"][2:] and state("run.h5") == state("whole.h5")
    status, _, err = neonish("train", "-s", "run.h5", "--resume", "--lora", 4)
    assert status == 1 and "--lora 4 is for the start of a run with --pretrained" in err
    status, _, err = neonish("train", "-s", "run.h5", "--resume", "--pretrained", "other")
    assert status == 1 and "run.h5 holds the model base, and not other" in err


def test_the_exported_folders_give_transformers_and_peft_the_same_predictions(cpu):
    peft = pytest.importorskip("peft")
    published("BertModel")
    fine_tuned(table(reviews(20)), "--lora", 2, "--lr", 0.1, "-e", 2, "-s", "run.h5")
    expected = Model("run.h5").predict("the plot was quite so very good").probabilities
    for kind in ("transformers", "peft"):
        assert neonish("export", "run.h5", kind, "--format", kind)[0] == 0
    classifier = transformers.AutoModelForSequenceClassification
    merged = classifier.from_pretrained("transformers")
    adapted = peft.PeftModel.from_pretrained(classifier.from_pretrained("base"), "peft")
    tokenizer = transformers.AutoTokenizer.from_pretrained("transformers")
    inputs = tokenizer("the plot was quite so very good", return_tensors="pt")
    for model in (merged, adapted):
        tiny.assert_close(expected, model(**inputs).logits.softmax(1))
    assert merged.config.id2label == {0: "bad", 1: "good"}
    status, _, err = neonish("export", "run.h5", "base", "--format", "transformers")
    assert status == 1 and "base is not empty" in err


def test_a_chats_loss_is_transformers_on_the_answers(backend):
    reference, tokenizer = published("LlamaForCausalLM", max_position_embeddings=32)
    chats = [chat("the film was", "good", "a plot", "so very bad"), chat("a", "quite good")]
    path = write_lines(Path("chats.jsonl"), chats)
    data = load(path, validation=0, **text_options("base"))
    model = model_for("base", data)

    ids = tokenizer.apply_chat_template([one["messages"] for one in chats], padding=True)
    ids = torch.tensor(ids["input_ids"])
    labels = torch.full_like(ids, -100)
    for row, answer in ((0, slice(8, 10)), (0, slice(17, 21)), (1, slice(6, 9))):
        labels[row, answer] = ids[row, answer]
    expected = reference(ids, labels=labels).loss.item()
    assert float(model.eval(data.train, cost_for(data))) == pytest.approx(expected, 1e-4)
    assert model.fit(data.train, cost_for(data), AdamW(), 1).costs == [
        pytest.approx(expected, 1e-4)
    ]


def test_lora_on_chats_changes_no_pretrained_weight(cpu):
    published("LlamaForCausalLM")
    texts = reviews(40, longest=6)
    write_lines(Path("chats.jsonl"), map(chat, *texts.values()))
    trained = fine_tuned("chats.jsonl", "--lora", 4, "--lr", 0.03, "-s", "run.h5")
    assert trained["recipe"]["epochs"] == 10 and trained["batch_size"] == 8
    assert trained["results"]["loss"] < 0.6 * trained["costs"][0]
    before, after = pretrained("base").state_dict(), Model("run.h5").state_dict()
    assert len(after) > len(before)
    assert all(np.array_equal(array, after[name]) for name, array in before.items())
    shutil.rmtree("base")
    assert run("eval", "run.h5")["perplexity"] == pytest.approx(trained["results"]["perplexity"])
    status, _, err = neonish("predict", "run.h5", "chats.jsonl", "-b", "cpu")
    assert status == 1 and "neonish generate" in err


def photos(count=24):
    rng = np.random.RandomState(0)
    for number in range(count):
        folder = Path("photos") / ("red", "green")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.randint(128, size=(20, 31, 3)) + 127 * (np.arange(3) == number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return "photos"


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"height": 8, "width": 8}},
        {"size": 8, "resample": 3, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.1]},
        {"size": 8, "do_normalize": False, "rescale_factor": 0.5},
        {"size": 12, "do_center_crop": True, "crop_size": 8},
    ],
)
def test_a_vit_gets_the_pixels_of_its_own_processor(settings):
    tiny.write("base", "ViTModel", image_size=8, num_hidden_layers=1)
    Path("base/preprocessor_config.json").write_text(json.dumps(settings))
    stored = load(photos(4), validation=0, **image_options("base")).preprocessing
    ((x, _),) = read_inputs(stored, "photos/red/0.png").batches()
    processor = transformers.ViTImageProcessorPil(**settings)
    expected = processor(Image.open("photos/red/0.png"), return_tensors="np").pixel_values
    np.testing.assert_allclose(x, expected, 1e-5, 1e-5)


def test_a_vit_learns_a_folder_of_images_from_python(cpu):
    tiny.write("base", "ViTForImageClassification", num_hidden_layers=1, num_labels=5)
    model = fine_tune("base", photos(), epochs=15, lr=0.01, audit=False, validation=0.25)
    stored = model.metadata["preprocessing"]
    assert stored["shape"] == [3, 8, 12] and stored["mean"] == stored["std"] == [0.5] * 3
    assert model.predict(["photos/red/0.png", "photos/green/1.png"]).labels.tolist() == [
        "red",
        "green",
    ]
    with pytest.raises(ValueError, match="images of 8x12, so their size cannot be changed"):
        fine_tune("base", "photos", image_size=16)


def test_the_recipe_follows_the_width_and_what_trains(cpu):
    published("BertModel", hidden_size=384, intermediate_size=4)
    data = load(reviews(400), **text_options("base"))
    models = (model_for("base", data, **how) for how in ({}, {"lora": 2}, {"frozen_up_to": ""}))
    assert [fine_tuning_recipe(model).lr for model in models] == [1e-4, 1e-3, 5e-3]
    assert fine_tuning_batch_size(data) == 32
    data.preprocessing["shape"] = [512]
    assert fine_tuning_batch_size(data) == 16


def test_a_frozen_trunk_leaves_all_of_a_new_head_to_train(cpu):
    published("DistilBertModel", n_layers=1)
    model = fine_tune("base", reviews(20), freeze=True, epochs=0)
    trained = {str(param.layer) for param in model.parameters() if not param.frozen}
    assert trained == {"pooler", "pooler_bias", "classifier", "classifier_bias"}
    assert fine_tuning_recipe(model).lr == 5e-3


@pytest.mark.parametrize(("tied", "trains"), [(True, set()), (False, {"decoder.W_head"})])
def test_an_output_matrix_of_its_own_follows_the_frozen_blocks(cpu, tied, trains):
    published("LlamaForCausalLM", tie_word_embeddings=tied)
    freeze(model := pretrained("base"), "decoder_block0")
    found = {key for key, tensor in model.named_tensors().items() if tensor.requires_grad}
    assert found == {"decoder_norm.gamma", *trains}


CHATS = [chat(" ".join(["a"] * n), "good") for n in range(1, 11)]


def test_lora_leaves_its_base_in_bfloat16(cpu):
    published("LlamaForCausalLM", dtype=torch.bfloat16)
    model = fine_tune("base", write_lines(Path("chats.jsonl"), CHATS), lora=2, epochs=1)
    assert {p.dtype.name for p in model.parameters() if p.frozen and p.ndim == 2} == {"bfloat16"}


def test_generation_stops_at_the_token_that_ended_the_answers(cpu):
    published("LlamaForCausalLM")  # as in many base models, the template ends a turn with another
    fine_tune("base", write_lines(Path("chats.jsonl"), CHATS), epochs=0).save_params("run.h5")
    model = Model("run.h5")
    assert model.layers.layers[0].end_tokens == PretrainedInfo.of(model).end_tokens == (2, 4)


def test_completions_end_with_the_configs_token_if_the_tokenizer_names_none(cpu):
    tiny.write("base", "GPT2LMHeadModel", eos_token_id=4)  # GPT-2 is published so
    samples.library_tokenizer(bert=False).save("base/tokenizer.json")
    path = write_lines(Path("pairs.jsonl"), [{"prompt": "a film", "completion": " is bad"}])
    ((_, t),) = load(path, validation=0, **text_options("base")).train.batches()
    assert samples.words_of(t.targets[t.weights == 1]) == "is bad <end>"


def test_a_published_head_keeps_the_order_of_its_classes(cpu):
    published("BertForSequenceClassification", id2label={0: "good", 1: "neutral", 2: "bad"})
    columns, model = reviews(20), pretrained("base", softmax=True)
    data = load(columns, validation=0, **text_options("base"))
    numbers = [0 if label == "good" else 2 for label in columns["label"]]
    expected = -np.log(model.get_outputs(data.train)[range(20), numbers]).mean()
    assert float(model.eval(data.train, cost_for(data))) == pytest.approx(expected, 1e-5)
    train(data, model, epochs=1, audit=False)
    assert model.metadata["classes"] == ["good", "neutral", "bad"]


def test_a_checkpoint_is_timed_on_random_ids(cpu):
    published("BertModel")
    fine_tuned(table(reviews(20)), "-e", 1, "-s", "run.h5")
    status, _, err = neonish("bench", "run.h5", "-b", "cpu", "--iterations", 1, "--skip", 0)
    assert status == 0, err


def test_two_workers_learn_chats_as_one_does(cpu, tmp_path):
    """The last batch has one chat, so one of them is idle."""
    published("LlamaForCausalLM")
    write_lines(Path("chats.jsonl"), map(chat, *reviews(17).values()))
    flags = tmp_path / "chats.jsonl", "--lora", 2, "--lr", 0.01, "--validation", 0, "-e", 2
    alone = fine_tuned(*flags)
    usual = "--pretrained", tmp_path / "base", "-b", "cpu", "-r", 0, "--no-audit", "--json"
    job = run_ranks(2, "-m", "neonish", "train", *usual, "--data", *flags)
    assert job.returncode == 0, job.stderr
    together = json.loads(job.stdout)
    np.testing.assert_allclose(together["costs"], alone["costs"], 1e-4)
    assert together["results"]["loss"] == pytest.approx(alone["results"]["loss"], 1e-4)


def test_ids_of_another_vocabulary_are_refused(cpu):
    published("BertModel")
    with pytest.raises(ValueError, match="needs the ids of its own tokenizer"):
        train(load(reviews(20)), pretrained("base", classes=2))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--lora 2", "--lora 2 is for the start of a run with --pretrained"),
        ("--pretrained base", "base takes texts: give a file of them as --data"),
        ("--pretrained base --data digits", "takes texts, and this data has image samples"),
        ("--pretrained base --data data.csv --lora 2 --freeze", "give --lora or --freeze"),
        ("--pretrained base --data data.csv --image-size 8", "image_size is for images"),
        ("--pretrained base --data data.csv --vocabulary-size 9", "has its own tokenizer"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(flags, complaint):
    published("BertModel")
    table(reviews(20))
    status, _, err = neonish("train", "-b", "cpu", *flags.split())
    assert status == 1 and complaint in err
