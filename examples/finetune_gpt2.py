"""Fine-tune distilgpt2 on Shakespeare, and let it write. Needs: pip install ".[pretrained]" """

import argparse

from shakespeare import next_token_data, read_text

from neonish.backends import gen_backend
from neonish.callbacks import Callbacks
from neonish.extras import require_extra
from neonish.layers import GeneralizedCost
from neonish.models import generate, pretrained
from neonish.models.hub import fetch
from neonish.optimizers import AdamW, CosineSchedule
from neonish.transforms import CrossEntropyMulti

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
parser.add_argument("--text", help="a UTF-8 file (default: download Tiny Shakespeare)")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--prompt", default="ROMEO:\n")
parser.add_argument("--tokens", type=int, default=60, help="how many to write")
parser.add_argument("-b", "--backend", default="mkl")
args = parser.parse_args()

BATCH, LENGTH = 4, 64
tokenizers = require_extra("tokenizers", "pretrained", "this example")
tokenizer = tokenizers.Tokenizer.from_file(str(fetch(args.model, "tokenizer.json")))
gen_backend(args.backend, batch_size=BATCH, rng_seed=0)
model = pretrained(args.model, softmax=True, input_shape=(LENGTH,))
ids = tokenizer.encode(read_text(args.text)).ids
train, test = next_token_data(ids, model.out_shape[-1], LENGTH, args.steps * BATCH, 4 * BATCH)

cost = GeneralizedCost(CrossEntropyMulti())
print(f"Held-out cost before: {model.eval(test, cost):.3f} nats a token")
optimizer = AdamW(1e-4, schedule=CosineSchedule(args.steps, warmup_steps=args.steps // 10))
model.fit(train, cost, optimizer, num_epochs=1, callbacks=Callbacks(model))
print(f"Held-out cost after:  {model.eval(test, cost):.3f} nats a token\n")

prompt = tokenizer.encode(args.prompt).ids
print(tokenizer.decode([*prompt, *generate(model, prompt, args.tokens, 0.8, top_k=50, seed=0)]))
