"""Learn Shakespeare a character at a time with an LSTM, and let it write.

Each batch of a `Text` continues the one before, so the LSTM carries its state through an epoch. To
write, it has to carry it from call to call too, since each call gives it only the newest character:
that is what `reset_cells=False` asks for.
"""

import numpy as np

from neonish.callbacks import Callbacks
from neonish.data import Shakespeare
from neonish.initializers import Constant
from neonish.layers import LSTM, Affine, GeneralizedCost
from neonish.models import Model
from neonish.optimizers import Adam, PolySchedule
from neonish.transforms import CrossEntropyMulti, LogLoss, Softmax
from neonish.util.argparser import NeonArgparser

parser = NeonArgparser(__doc__, default_overrides={"batch_size": 32, "epochs": 3})
parser.add_argument("--units", type=int, default=128)
parser.add_argument("--prompt", default="ROMEO:\n")
parser.add_argument("--characters", type=int, default=300, help="how many to write")
parser.add_argument("--temperature", type=float, default=0.7)
args = parser.parse_args()
plays = Shakespeare(timesteps=40, path=args.data_dir)
text = plays.train_iter
if unknown := set(args.prompt) - set(text.vocab):
    parser.error(f"the text has no {min(unknown)!r}")

lstm = LSTM(args.units)
model = Model([lstm, Affine(text.nclass, bias=Constant(0), activation=Softmax())])
model.fit(
    text,
    cost=GeneralizedCost(CrossEntropyMulti()),
    optimizer=Adam(learning_rate=0.01, schedule=PolySchedule(args.epochs, 1)),
    num_epochs=args.epochs,
    callbacks=Callbacks(model, eval_set=plays.valid_iter, **args.callback_args),
)
print(f"Held-out cost: {model.eval(plays.valid_iter, LogLoss()):.3f} nats a character\n")

lstm.reset_cells = False
model.reset_state()
one_hot, rng = np.eye(text.nclass, dtype=np.float32), np.random.default_rng(args.rng_seed)
fresh = [text.token_to_index[character] for character in args.prompt or "\n"]
print(args.prompt, end="")
for _ in range(args.characters):
    odds = model.get_outputs(one_hot[None, fresh])[0, -1].astype(float) ** (1 / args.temperature)
    fresh = [rng.choice(text.nclass, p=odds / odds.sum())]
    print(text.index_to_token[fresh[0]], end="", flush=True)
print()
