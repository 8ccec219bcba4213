"""Generation in neonish, llama.cpp and CTranslate2. Each notes the tokens a second of its turn."""

import ctypes
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from neonish.backends import gen_backend
from neonish.layers.weights import matrices, values_of
from neonish.models import generate, pretrained
from neonish.models.hub import PretrainedInfo

#: Touches `count` cache lines, in several sequential streams a thread.
READER = """
typedef long line __attribute__((vector_size(64), aligned(8)));
long read_all(const line *lines, long count, int threads, int streams) {
    long seen = 0, run = count / threads / streams;
#pragma omp parallel for num_threads(threads) reduction(| : seen)
    for (int thread = 0; thread < threads; thread++) {
        long own = 0;
        for (long i = 0; i < run; i++)
            for (int s = 0; s < streams; s++) own |= lines[(thread * streams + s) * run + i][0];
        seen |= own;
    }
    return seen;
}
"""


def _serve(turns, work, amount):
    for _ in turns:
        start = time.perf_counter()
        work()
        turns.notes["rate"] = amount / (time.perf_counter() - start)


def _prompt(length):
    return np.random.default_rng(0).integers(100, 40000, length).tolist()


def ours(turns, threads, name, weights, prompt, count):
    gen_backend("mkl", threads=threads)
    model, ids = pretrained(name, weights=weights), _prompt(prompt)
    streamed = [
        getattr(layer, key) for layer, key in matrices(model) if "positions" not in layer.label
    ]
    streamed += [weight.scales for weight in streamed if weight.scales is not None]
    turns.notes["weight_bytes"] = sum(weight.value.nbytes() for weight in streamed)
    _serve(turns, lambda: list(generate(model, ids, count, 0, stop=())), max(prompt, count))


def ctranslate2(turns, threads, folder, kind, prompt, count):
    import ctranslate2

    generator = ctranslate2.Generator(folder, compute_type=kind, intra_threads=threads)
    vocabulary = json.loads((Path(folder) / "vocabulary.json").read_text("utf-8"))
    tokens = [vocabulary[i] for i in _prompt(prompt)]

    def work():
        lengths = {"max_length": count, "min_length": count}
        (found,) = generator.generate_batch([tokens], include_prompt_in_result=False, **lengths)
        assert len(found.sequences_ids[0]) == count

    _serve(turns, work, max(prompt, count))


def llama_cpp(turns, threads, program, file, prompt, count):
    """With or without flash attention, whichever is faster in the first turn. It draws no token."""
    sizes = ["-p", "0", "-n", str(count)] if count > 1 else ["-p", str(prompt), "-n", "0"]
    command = [program, "-m", file, "-t", str(threads), "-r", "1", "-o", "json", *sizes, "-fa"]
    settings = ["on", "off"]
    for _ in turns:
        runs = {one: subprocess.check_output([*command, one]) for one in settings}
        rates = {one: json.loads(output)[0]["avg_ts"] for one, output in runs.items()}
        settings = [max(rates, key=rates.get)]
        turns.notes["rate"] = rates[settings[0]]


def memory(turns, threads):
    """Bytes a second that the threads read of 512 MB, with the best number of streams."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-fopenmp", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/reader.so"]
        subprocess.run(["cc", *flags], input=READER, text=True, check=True)
        read_all = ctypes.CDLL(f"{folder}/reader.so").read_all
    read_all.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_int, ctypes.c_int]
    data = np.ones(512_000_000, np.uint8)

    def rate(streams, passes=5):
        start = time.perf_counter()
        for _ in range(passes):
            read_all(data.ctypes.data, data.size // 64, threads, streams)
        return passes * data.size / (time.perf_counter() - start)

    for _ in turns:
        turns.notes["rate"] = max(map(rate, (1, 4, 8)))


def perplexities(name, text, threads, passages=8, length=512):
    gen_backend("mkl", threads=threads)
    ids = PretrainedInfo.read(name).tokenizer().encode(text[: 20 * passages * length]).ids
    rows = np.reshape(ids[: passages * length], (passages, length))
    found = {}
    for weights in ("float32", "int8"):
        model, losses = pretrained(name, weights=weights), []
        for row in rows:
            logits = model.get_outputs(row[None])[0, :-1]
            logits -= logits.max(1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(length - 1), row[1:]])
        found[weights] = float(np.exp(np.mean(losses, dtype=np.float64)))
    return found


def ctranslate2_folder(name, folder):
    path = folder / f"{Path(name).name}-ctranslate2"
    if not (path / "vocabulary.json").exists():
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(name).convert(str(path), quantization="float32", force=True)
    return str(path)


_GGUF_NAMES = {
    "W_query": "attn_q",
    "W_key": "attn_k",
    "W_value": "attn_v",
    "W_out": "attn_output",
    "W_gate": "ffn_gate",
    "W_up": "ffn_up",
    "W_down": "ffn_down",
}


def gguf_file(name, kind, folder):
    """A Llama with a tied head, for timing alone: no tokenizer, and Q and K are not permuted."""
    path = folder / f"{Path(name).name}-{kind}.gguf"
    if path.exists():
        return str(path)
    import gguf

    gen_backend("cpu")
    (decoder,), config = pretrained(name).layers.layers, PretrainedInfo.read(name).config
    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_tokenizer_model("none")
    for setting, key in {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
        "rope_freq_base": "rope_theta",
    }.items():
        getattr(writer, f"add_{setting}")(config[key])
    tensors = {"token_embd": decoder.W, "output_norm": decoder.norm.gamma}
    for i, block in enumerate(decoder.blocks):
        tensors |= {f"blk.{i}.attn_norm": block.norm1.gamma, f"blk.{i}.ffn_norm": block.norm2.gamma}
        for layer, key in matrices(block):
            tensors[f"blk.{i}.{_GGUF_NAMES[key]}"] = getattr(layer, key)
    for key, tensor in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        values = gguf.quantize(values_of(tensor).astype(np.float32), stored)
        writer.add_tensor(f"{key}.weight", values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path.with_suffix(".part").rename(path))
