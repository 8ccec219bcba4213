"""Text in and text out, in Python and by `neonish generate`."""

import io
import os
import sys

import pytest
import tokenizers

from neonish.cli import main
from neonish.layers import GPT
from neonish.models import Model, generate_text, pretrained
from neonish.models.generation.text import whole_characters
from neonish.models.hub.repository import Unreachable
from neonish.terminal import printable
from tests.generation import chatting
from tests.generation.test_tokens import greedy
from tests.runs.test_cli import neonish

QUESTION = [{"role": "user", "content": "Grüße?"}]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """The folder, and what transformers makes of a text or of messages."""
    folder = tmp_path_factory.mktemp("chat")
    reference, tokenizer = chatting.write(folder)

    def answer(prompt, count):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=True
            )
        ids = greedy(reference, tokenizer.encode(prompt), count)
        return tokenizer.decode(ids, skip_special_tokens=True)

    return folder, answer


def test_a_character_is_given_once_all_its_bytes_have_come():
    tokenizer = chatting.byte_tokenizer()
    ids = tokenizer.encode("aé日🙂").ids
    assert len(ids) == 10
    assert list(whole_characters(tokenizer.decode, [], ids)) == list("aé日🙂")
    assert list(whole_characters(tokenizer.decode, [], ids[:2])) == ["a", "\ufffd"]


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    assert list(whole_characters(tokenizer.decode, [0], [1, 2, 3, 0])) == [" b", "c", " a"]


@pytest.mark.parametrize("prompt", ["Grüße?", QUESTION])
def test_the_text_is_that_of_transformers(cpu, chat, prompt):
    folder, answer = chat
    assert "".join(generate_text(pretrained(folder), prompt, 25, top_k=1)) == answer(prompt, 25)


def test_a_published_model_answers_and_stops(mkl):
    try:
        model = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except Unreachable as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = "The capital of France is Paris."  # that of transformers 5.27 in float32
    assert "".join(generate_text(model, question, 200, top_k=1)) == answer


def test_the_command_chats_or_continues(chat, cpu, tmp_path, monkeypatch):
    folder, answer = chat
    pretrained(folder).save_params(tmp_path / "run.h5")
    system = [{"role": "system", "content": "Be brief."}, *QUESTION]
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("Grüße?\r\n".encode("utf-8-sig")))
    )
    for argv, prompt in (
        ([folder, "Grüße?"], QUESTION),
        ([folder, "Grüße?", "--raw"], "Grüße?"),
        ([tmp_path / "run.h5", "-", "--system", "Be brief."], system),
    ):
        shown = printable(answer(prompt, 12), keep="\n\t")
        assert neonish("generate", *argv, "-n", 12, "-b", "cpu") == (0, f"{shown}\n", "")


def test_the_command_draws_by_its_seed(chat):
    flags = "-n", 12, "-b", "cpu", "--top-p", 0.9, "--weights", "int8", "--seed"
    runs = [neonish("generate", chat[0], "Hi", *flags, seed) for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2] and runs[0][0] == 0


def test_the_command_takes_a_model_of_characters(cpu, tmp_path):
    model, path = Model([GPT(3, 4, 1, 1, 8)], (8,)), tmp_path / "run.h5"
    model.save_params(path)
    assert "has no tokenizer" in neonish("generate", path, "ab", "-b", "cpu")[2]
    model.metadata |= {"classes": list("abc"), "preprocessing": {"kind": "character"}}
    model.save_params(path)
    status, out, _ = neonish("generate", path, "ab", "-n", 20, "--temperature", 9, "-b", "cpu")
    assert (status, len(out), set(out)) == (0, 21, set("abc\n"))
    for argv, message in (
        (["ax"], "does not know the character 'x'"),
        ([""], "the prompt is empty"),
        (["a\udcff"], "not text"),
        (["a", "--system", "b"], "--system needs a chat template"),
        (["a", "--revision", "main"], "--revision is for a repository"),
    ):
        status, _, err = neonish("generate", path, *argv, "-b", "cpu")
        assert status == 1 and message in err


@pytest.fixture
def letters(cpu, tmp_path):
    """The flags of a command whose model knows ü and 日, and draws both."""
    model = Model([GPT(3, 4, 1, 1, 8)], (8,))
    model.metadata |= {"classes": list("ü日\n"), "preprocessing": {"kind": "character"}}
    model.save_params(tmp_path / "run.h5")
    return "generate", str(tmp_path / "run.h5"), "--temperature=9", "--seed=0", "-n30", "-bcpu"


def test_the_command_works_in_a_latin_1_locale(letters, monkeypatch):
    expected = neonish(*letters, "ü")[1]
    assert {"ü", "日"} <= set(expected)
    monkeypatch.setattr(os, "fsencode", lambda text: os.fspath(text).encode("latin-1"))
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert main([*letters, "ü"]) == 0
    assert out.buffer.getvalue().decode("latin-1") == expected.replace("日", r"\u65e5")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("ü\r\n日\r\n", "utf-16"), ("ü\r日\r", "utf-8"), ("ü\n日\n\x1a", "utf-8")],
)
def test_a_prompt_is_read_as_any_text_file(letters, monkeypatch, text, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode(encoding))))
    assert neonish(*letters, "-") == neonish(*letters, "ü\n日")


def test_a_prompt_in_another_encoding_is_refused_or_read_by_its_flag(letters, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("ü".encode("latin-1"))))
    assert "name the file's encoding with --encoding" in neonish(*letters, "-")[2]
    sys.stdin.seek(0)
    assert neonish(*letters, "-", "--encoding", "latin1") == neonish(*letters, "ü")


@pytest.mark.parametrize("prompt", ["a\ud83d", [{"role": "user", "content": "a\ud83d"}]])
def test_half_a_character_is_named(cpu, chat, prompt):
    with pytest.raises(ValueError, match="half of a character"):
        generate_text(pretrained(chat[0]), prompt, 1)
