"""Continue a text, or answer a question, with a language model.

    neonish generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    neonish generate distilgpt2 "Once upon a time" --temperature 0.8 --top-p 0.9
    neonish generate run.h5 - < question.txt

A model with a chat template answers the prompt, and any other continues it. Only the new text is
printed, as it is made.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from typing import Any

from neonish.cli import options
from neonish.data.files import decode_text
from neonish.layers.transformer_stacks import quantize
from neonish.layers.weights import widen
from neonish.models import Model, generate_text, pretrained
from neonish.models.hub import PretrainedInfo


def configure(parser: argparse.ArgumentParser) -> None:
    add, whole, number = parser.add_argument, options.whole_number, options.non_negative
    add("model", type=options.path, help="a repository on the hub, its folder, or a checkpoint")
    add("prompt", help="the text; - reads it from standard input")
    add("--encoding", metavar="NAME", help="of standard input, such as cp1252 (default: UTF-8)")
    add("-n", "--tokens", type=whole(1), default=200, metavar="N", help="at most (default: 200)")
    chat = parser.add_mutually_exclusive_group().add_argument
    chat("--system", metavar="TEXT", help="the system message of a chat")
    chat("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--weights", choices=("float32", "int8"), help="(default: as they are stored)")
    add("--revision", help="a branch, a tag or a commit of the repository")

    add = parser.add_argument_group("sampling (default: always the likeliest token)").add_argument
    add("--temperature", type=number, metavar="T", help="1 if --top-k or --top-p is given")
    add("--top-k", type=whole(1), metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=number, metavar="P", help="draw from the likeliest that add up to P")
    add("--repetition-penalty", type=number, default=1.0, metavar="R", help="above 1 deters")
    options.add_backend_options(parser)


def run(args: argparse.Namespace) -> int:
    text = _prompt(args.prompt, args.encoding)
    options.start_backend(args)
    model = _model(args)
    info = PretrainedInfo.of(model)
    prompt: Any = text
    if info and info.chat_template and not args.raw:
        turns = {"system": args.system, "user": text}
        prompt = [{"role": k, "content": v} for k, v in turns.items() if v is not None]
    elif args.system is not None:
        raise ValueError(f"--system needs a chat template, and {args.model} has none")

    samples = args.top_k is not None or args.top_p is not None
    for piece in generate_text(
        model,
        prompt,
        args.tokens,
        temperature=float(samples) if args.temperature is None else args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        repetition_penalty=args.repetition_penalty,
        seed=args.rng_seed,
    ):
        print(piece, end="", flush=True)
    print()
    return 0


def _prompt(given: str, encoding: str | None) -> str:
    if given == "-":  # without the line end that an editor or `echo` adds
        given = decode_text(sys.stdin.buffer.read(), "standard input", encoding).removesuffix("\n")
    elif encoding:
        raise ValueError("--encoding is for a prompt on standard input: give - as the prompt")
    elif re.search("[\udc80-\udcff]", given):  # how Python keeps the bytes that it cannot decode
        raise ValueError(f"the prompt is not text in {sys.getfilesystemencoding()}")
    if not given:
        raise ValueError("the prompt is empty")
    return given


def _model(args: argparse.Namespace) -> Model:
    if not (os.path.isfile(args.model) or args.model.endswith(".h5")):
        return pretrained(args.model, revision=args.revision, weights=args.weights)
    if args.revision:
        raise ValueError(f"--revision is for a repository, and {args.model} is a checkpoint")
    model = Model(args.model, weights_only=True)
    if args.weights == "int8":
        quantize(model)
    elif args.weights:
        widen(model.parameters())
    return model
