import pytest
from tokenizers import AddedToken

from neonish.data import chat_template
from neonish.data.chat_template import ChatTemplate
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


def render_chat(source, *arguments, **variables):
    with ChatTemplate(source, **variables) as template:
        return template.render(*arguments)


def encode_chat(tokenizer, source, *arguments):
    with ChatTemplate(source) as template:
        return template.encode(tokenizer, *arguments)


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


@pytest.mark.parametrize("normalized", [False, True])  # GPT-2's special token is
def test_a_message_cannot_end_its_own_turn(normalized):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([AddedToken("<|end|>", normalized=normalized)])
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
        ("{% for i in range(999) %}{{ 'a' * 9999 }}{% endfor %}", "writes over"),
        ("{% set a = 'a'.center(2 * 10**9) %}", "needs over 1,024 MiB of memory"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_errors_are_named(template, message):
    with pytest.raises(ValueError, match=f"the chat template fails: .*{message}"):
        render_chat(template, CHAT, True)


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(9999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9**(9**8) }}",
    ],
)
def test_a_template_that_runs_on_is_stopped(template, monkeypatch):
    monkeypatch.setattr(chat_template, "MOST_CPU_SECONDS", 0.1)
    with pytest.raises(ValueError, match=r"the chat template fails: it runs for over 0\.1 seconds"):
        render_chat(template, CHAT, True)


@pytest.mark.parametrize("messages", ["Hi", [], CHAT[0], ["Hi"], [{"role": "user"}]])
def test_what_is_no_conversation_is_refused(messages):
    with pytest.raises(ValueError, match="message"):
        render_chat(CHATML, messages, True)


def test_answers_are_not_guessed_if_the_template_rewrites_earlier_turns(tokenizer):
    with pytest.raises(ValueError, match="rewrites earlier turns"):
        encode_chat(tokenizer, "{{ messages[-1].content }}", CHAT, False)
