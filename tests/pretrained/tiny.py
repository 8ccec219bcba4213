"""Tiny models of each family, which transformers makes, writes and runs."""

import json

import numpy as np
import pytest

from neonish.data import Sequences

torch = pytest.importorskip("torch", reason="transformers is the reference")
transformers = pytest.importorskip("transformers", reason="transformers is the reference")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_MLP = {**_SIZES, "intermediate_size": 24}
_TEXT = {"vocab_size": 23, "max_position_embeddings": 20}
_LLAMA = {**_MLP, **_TEXT, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2}
#: By the prefix of their classes.
CONFIGS = {
    "Bert": {**_MLP, **_TEXT},
    "DistilBert": {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24, **_TEXT},
    "Roberta": {**_MLP, **_TEXT, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "XLMRoberta": {**_MLP, **_TEXT, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "ViT": {**_MLP, "image_size": [8, 12], "patch_size": 4},
    "GPT2": {**_SIZES, **_TEXT, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 2},
    "Llama": {**_LLAMA, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "Qwen2": {**_LLAMA, "tie_word_embeddings": True},
}
IDS, LENGTHS = np.random.RandomState(2).randint(3, 23, (3, 7)), np.array([7, 3, 5])


def write(folder, kind, dtype=None, shard_size="1GB", **settings):
    """Saves a model of a class, with weights large enough for each of them to matter."""
    config = next(sizes for prefix, sizes in CONFIGS.items() if kind.startswith(prefix))
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    model = kind(kind.config_class(**config | settings))
    with torch.no_grad():
        for name, param in model.named_parameters():
            is_gain = param.ndim == 1 and name.endswith("weight")
            param.copy_((is_gain + 0.3 * torch.randn(param.shape)).to(dtype))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return (kind.from_pretrained(folder, dtype=torch.float32) if dtype else model).eval()


def reconfigure(folder, **changes):
    """A change to ... removes the key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))


def batch(config):
    """Our input and transformers': images, or padded ids with token types if there are any."""
    rng = np.random.RandomState(1)
    if config.model_type == "vit":
        images = rng.randn(3, 3, *np.broadcast_to(config.image_size, 2)).astype(np.float32)
        return images, {"pixel_values": torch.tensor(images)}
    ids, real = IDS, np.arange(7) < LENGTHS[:, None]
    theirs = {"input_ids": np.where(real, ids, config.pad_token_id), "attention_mask": 1 * real}
    ours = Sequences(ids, LENGTHS)  # whose padding holds other ids
    if config.model_type == "bert":
        types = 1 * (np.arange(7) >= LENGTHS[:, None] // 2)
        ours, theirs["token_type_ids"] = [ours, np.where(real, types, 9)], types * real
    return ours, {key: torch.tensor(value) for key, value in theirs.items()}


def outputs_of(reference, inputs):
    found = reference(**inputs)
    if "start_logits" in found:
        return torch.stack([found.start_logits, found.end_logits], -1)
    return found.logits if "logits" in found else found.last_hidden_state


def assert_close(got, wanted, lengths=None):
    """Within 1e-4 of the largest, over the steps that are not padding."""
    wanted = wanted.detach().numpy() if isinstance(wanted, torch.Tensor) else wanted
    assert got.shape == wanted.shape
    if lengths is not None and got.ndim == 3:
        real = np.arange(got.shape[1]) < lengths[:, None]
        got, wanted = got[real], wanted[real]
    np.testing.assert_allclose(got, wanted, 0, 1e-4 * np.abs(wanted).max())


def assert_agrees(model, reference):
    ours, theirs = batch(reference.config)
    lengths = LENGTHS if "input_ids" in theirs else None
    assert_close(model.get_outputs(ours), outputs_of(reference, theirs), lengths)
