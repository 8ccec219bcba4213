"""Each family of transformers gives what transformers gives, from files that it wrote."""

import pytest

from neonish.models import pretrained
from tests.pretrained import tiny
from tests.pretrained.tiny import assert_agrees, torch

MAIN = [
    "BertForSequenceClassification",
    "DistilBertForSequenceClassification",
    "RobertaForSequenceClassification",
    "ViTForImageClassification",
    "GPT2LMHeadModel",
    "LlamaForCausalLM",
    "Qwen2ForCausalLM",
]
OTHERS = [
    "BertModel",
    "BertForTokenClassification",
    "DistilBertModel",
    "DistilBertForQuestionAnswering",
    "RobertaForTokenClassification",
    "XLMRobertaModel",
    "XLMRobertaForSequenceClassification",
    "ViTModel",
    "GPT2ForSequenceClassification",
    "GPT2ForTokenClassification",
    "LlamaModel",
    "LlamaForSequenceClassification",
    "Qwen2ForTokenClassification",
]


@pytest.mark.parametrize("kind", MAIN)
def test_each_family_agrees_on_each_backend(backend, tmp_path, kind):
    reference = tiny.write(tmp_path, kind)
    assert_agrees(pretrained(tmp_path), reference)


@pytest.mark.parametrize("kind", OTHERS)
def test_each_head_agrees(cpu, tmp_path, kind):
    reference = tiny.write(tmp_path, kind)
    assert_agrees(pretrained(tmp_path), reference)


def test_bfloat16(cpu, tmp_path):
    reference = tiny.write(tmp_path, "LlamaForCausalLM", torch.bfloat16)
    assert_agrees(pretrained(tmp_path), reference)
