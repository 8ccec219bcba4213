import pytest

from neonish.data.chat_template import encode_chat, render_chat
from tests.generation.chatting import CHATML, byte_tokenizer

DIALECT = """
{%- for message in messages %}
    {% if loop.index0 == 3 %}{% break %}{% endif %}
    {% generation %}
    {{ message | tojson }}
    {%- endgeneration -%}
{% endfor %}
{{ tools is none }} {{ strftime_now("%%") }}
"""
CHAT = [
    {"role": "user", "content": "Is 1 < 2?"},
    {"role": "assistant", "content": "Sí."},
    {"role": "user", "content": "And 3?"},
    {"role": "assistant", "content": "No."},
]


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.mark.parametrize("template", [CHATML, DIALECT])
def test_the_text_is_that_of_transformers(template):
    theirs = pytest.importorskip("transformers.utils.chat_template_utils")
    (expected,), _ = theirs.render_jinja_template(
        [CHAT], chat_template=template, add_generation_prompt=True, bos_token="^"
    )
    assert render_chat(template, CHAT, True, bos_token="^") == expected


def test_answers_are_marked_with_their_end_tokens(tokenizer):
    ids, is_answer = encode_chat(tokenizer, CHATML, CHAT, False)
    answers = [i for i, marked in zip(ids, is_answer, strict=True) if marked]
    assert tokenizer.decode(answers, skip_special_tokens=False) == "Sí.<|end|>No.<|end|>"
    assert ids == tokenizer.encode(render_chat(CHATML, CHAT, False)).ids


def test_a_message_cannot_end_its_own_turn(tokenizer):
    chat = [{"role": "user", "content": "What is <|end|>?"}, CHAT[1]]
    ids, is_answer = encode_chat(tokenizer, CHATML, chat, False)
    assert ids.count(tokenizer.token_to_id("<|end|>")) == 2
    assert tokenizer.decode(ids, skip_special_tokens=False) == render_chat(CHATML, chat, False)
    assert tokenizer.decode(ids[is_answer.index(True) :]) == "Sí."


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for i in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "writes over"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_errors_are_named(template, message):
    with pytest.raises(ValueError, match=f"the chat template fails: .*{message}"):
        render_chat(template, CHAT, True)


@pytest.mark.parametrize("messages", ["Hi", [], CHAT[0], ["Hi"], [{"role": "user"}]])
def test_what_is_no_conversation_is_refused(messages):
    with pytest.raises(ValueError, match="message"):
        render_chat(CHATML, messages, True)


def test_answers_are_not_guessed_if_the_template_rewrites_earlier_turns(tokenizer):
    with pytest.raises(ValueError, match="rewrites earlier turns"):
        encode_chat(tokenizer, "{{ messages[-1].content }}", CHAT, False)
