"""Train a small GPT on Shakespeare, a character at a time, and let it write."""

import argparse

from shakespeare import next_token_data, read_text

from neonish.backends import gen_backend
from neonish.callbacks import Callbacks
from neonish.layers import GPT, Activation, GeneralizedCost
from neonish.models import Model, generate
from neonish.optimizers import AdamW, CosineSchedule
from neonish.transforms import CrossEntropyMulti, Softmax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", help="a UTF-8 file (default: download Tiny Shakespeare)")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--prompt", default="ROMEO:\n")
parser.add_argument("--characters", type=int, default=400, help="how many to write")
parser.add_argument("-b", "--backend", default="mkl")
args = parser.parse_args()

BATCH, LENGTH = 16, 64
gen_backend(args.backend, batch_size=BATCH, rng_seed=0)
text = read_text(args.text)
alphabet = sorted(set(text + args.prompt))
id_of = {character: i for i, character in enumerate(alphabet)}
ids = [id_of[character] for character in text]
train, test = next_token_data(ids, len(alphabet), LENGTH, args.steps * BATCH, 16 * BATCH)

gpt = GPT(len(alphabet), width=128, heads=4, depth=4, max_length=LENGTH)
model, cost = Model([gpt, Activation(Softmax())]), GeneralizedCost(CrossEntropyMulti())
schedule = CosineSchedule(args.steps, warmup_steps=args.steps // 10, final_rate=3e-4)
optimizer = AdamW(3e-3, beta_2=0.99, weight_decay=0.1, decay_vectors=False, schedule=schedule)
model.fit(train, cost, optimizer, num_epochs=1, callbacks=Callbacks(model))
print(f"Held-out cost: {model.eval(test, cost):.3f} nats a character\n")

print(args.prompt, end="")
for token in generate(model, [id_of[c] for c in args.prompt], args.characters, 0.8, seed=0):
    print(alphabet[token], end="", flush=True)
print()
