"""A tiny chat model, whose tokens are single bytes."""

import tokenizers

from tests.pretrained import tiny

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer():
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {letter: i for i, letter in enumerate(sorted(byte_level.alphabet()))}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    made.pre_tokenizer, made.decoder = byte_level, tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<|start|>", "<|end|>"])
    return made


def write(folder, template=CHATML):
    """Returns transformers' model and its tokenizer."""
    sizes = {"vocab_size": 258, "max_position_embeddings": 400, "eos_token_id": 257}
    model = tiny.write(folder, "LlamaForCausalLM", tiny.torch.bfloat16, **sizes)
    tokenizer = tiny.transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return model, tokenizer
