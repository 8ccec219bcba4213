"""Chats in JSON Lines, of which only the answers are learned."""

import gzip
import json

import pytest

from neonish.data import DataWarning, load
from tests.finetuning.samples import TEMPLATE, chat, for_decoder, for_encoder, words_of, write_lines

CHATS = [chat("the film", "good", "the plot", "very bad", "so"), chat("a <end> film", "good")]


def lessons(path, tokenizer=None):
    """For each chat, what the model reads and the tokens that it is asked for."""
    ((x, t),) = load(path, tokenizer=tokenizer or for_decoder(), validation=0).train.batches()
    for row, step in zip(*t.weights[:, :-1].nonzero(), strict=True):
        assert step + 1 == x.lengths[row] or t.targets[row, step] == x.values[row, step + 1]
    rows = zip(*x, *t, strict=True)
    return [(words_of(ids[:n]), words_of(asked[w == 1])) for ids, n, asked, w in rows]


def test_the_targets_are_the_answers_with_their_end_tokens(tmp_path):
    first, second = lessons(write_lines(tmp_path / "chats.jsonl", CHATS))
    assert first == (
        "user : the film <end> assistant : good <end> user : the plot <end> assistant : very bad",
        "good <end> very bad <end>",
    )
    assert second[1] == "good <end>" and second[0].count("<end>") == 1  # a user's text stays text


def test_prompts_and_completions(tmp_path):
    path = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "the film", "completion": " is bad"}])
    assert lessons(path) == [("user : the film <end> assistant : is bad", "is bad <end>")]
    assert lessons(path, for_decoder(template=None)) == [("the film is bad", "is bad <end>")]
    with pytest.raises(ValueError, match="line 1 has messages, and the model has no chat template"):
        lessons(write_lines(path, CHATS), for_decoder(template=None))


def test_a_file_as_people_save_it(tmp_path):
    expected = lessons(write_lines(tmp_path / "clean.jsonl", CHATS))
    text = "".join(f"\ufeff{json.dumps(row | {'id': 7})}\r\n \r\n" for row in CHATS)
    (tmp_path / "Chats.JSONL.gz").write_bytes(gzip.compress(text.encode()))
    assert lessons(tmp_path / "Chats.JSONL.gz") == expected


def test_a_system_prompt_beside_the_messages_is_their_first(tmp_path):
    rows = [chat("a", "good"), {"prompt": "so", "completion": "bad"}]
    path = write_lines(tmp_path / "chats.jsonl", [row | {"system": "very"} for row in rows])
    assert [read[:25] for read, _ in lessons(path)] == ["system : very <end> user "] * 2


def test_a_greeting_of_the_assistant_is_no_answer(tmp_path):
    messages = [{"role": "assistant", "content": "so"}, *chat("a", "good")["messages"]]
    ((_, asked),) = lessons(write_lines(tmp_path / "chats.jsonl", [{"messages": messages}]))
    assert asked == "good <end>"


def calling(name):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": name}}]}
    return {"messages": [{"role": "user", "content": "a"}, call]}


def test_tool_calls_are_learned_and_tell_chats_apart(tmp_path):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %} {{ eos_token }}"
    tokenizer = for_decoder(template=TEMPLATE.replace("{{ eos_token }}", calls))
    path = write_lines(tmp_path / "train.jsonl", [calling("film")])
    assert lessons(path, tokenizer) == [("user : a <end> assistant : film", "film <end>")]
    write_lines(tmp_path / "valid.jsonl", [calling("plot")])
    assert load(tmp_path, tokenizer=tokenizer).validation.ndata == 1


@pytest.mark.parametrize(
    ("row", "key"), [(calling("film"), "tool_calls"), (CHATS[1] | {"tools": [{}]}, "tools")]
)
def test_tools_that_the_template_would_drop_are_refused(tmp_path, row, key):
    with pytest.raises(ValueError, match=f"line 1 has {key}, which the model's chat template"):
        lessons(write_lines(tmp_path / "chats.jsonl", [row]))


def test_a_folder_of_parts(tmp_path):
    write_lines(tmp_path / "train.jsonl", CHATS)
    write_lines(tmp_path / "valid.jsonl", [chat("a plot", "bad"), CHATS[0]])
    with pytest.warns(DataWarning, match="left out 1 of 2 validation samples"):
        data = load(tmp_path, tokenizer=for_decoder())
    assert (data.kind, data.train.ndata, data.validation.ndata) == ("chat", 2, 1)


def test_long_chats_are_cut_with_a_warning_and_never_dropped(tmp_path):
    path = write_lines(tmp_path / "chats.jsonl", [CHATS[0], chat("a", "good")])
    with pytest.warns(DataWarning, match="1 of 2 chats were cut to 12 tokens"):
        assert [asked for _, asked in lessons(path, for_decoder(12))] == ["good <end>"] * 2
    with pytest.raises(ValueError, match="line 1 has no answer within its first 7 tokens"):
        lessons(path, for_decoder(7))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"messages": [', "line 2, column 15: this is not JSON"),
        ("[]", "line 2 holds a list, and a chat is"),
        ('{"conversations": []}', "line 2 has conversations, and a chat is"),
        ('{"messages": [{"role": "Assistant", "content": ""}]}', "message 1 needs a role among"),
        ('{"messages": [{"role": "user", "content": null}]}', "needs a text as its content"),
        ('{"messages": [{"role": "user", "content": "", "weight": 0}]}', "has a weight"),
        (json.dumps(chat("a film")), "line 2 has no answer to learn"),
        (json.dumps(chat("a \ud83d", "good")), "line 2 cannot be read"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, complaint):
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps(CHATS[0])}\n{line}")
    with pytest.raises(ValueError, match=complaint):
        lessons(tmp_path / "chats.jsonl")


@pytest.mark.parametrize("tokenizer", [None, for_encoder()])
def test_chats_need_a_language_model(tmp_path, tokenizer):
    with pytest.raises(ValueError, match="train a pretrained language model: name one with"):
        load(write_lines(tmp_path / "chats.jsonl", CHATS), tokenizer=tokenizer)
