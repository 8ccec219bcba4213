"""Train one traffic-sign network on each backend in turn, with its timing tables.

All start from the same weights and see the same batches, so their costs can be compared too.
"""

from neonish.backends import available_backends, gen_backend
from neonish.callbacks import Callbacks
from neonish.data import load
from neonish.initializers import Constant
from neonish.layers import Affine, Conv, GeneralizedCost, Pooling
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import Accuracy, CrossEntropyMulti, Rectlin, Softmax
from neonish.util.argparser import NeonArgparser

parser = NeonArgparser(__doc__, default_overrides={"batch_size": 32, "rng_seed": 0})
parser.add_argument("--data", default="gtsrb", help="a data set's name or path")
parser.add_argument("--backends", nargs="+", help="default: all that start")
parser.add_argument("--iterations", type=int, default=10, help="to time")
args = parser.parse_args(gen_be=False)
if args.save_path or args.output_file or args.model_file:
    parser.error("this trains several models, so it takes none of -s, -o and --model_file")


def network(classes):
    relu = {"bias": Constant(0), "activation": Rectlin()}
    stages = [[Conv((3, 3, filters), **relu), Pooling(2)] for filters in (16, 32, 64)]
    return [stages, Affine(128, **relu), Affine(classes, bias=Constant(0), activation=Softmax())]


rows = []
for name in args.backends or available_backends():
    print(f"\nOn {name}")
    gen_backend(name, batch_size=args.batch_size, rng_seed=args.rng_seed)
    data = load(args.data, args.data_dir, image_size=32, augment="shift=2", validation=0)
    model = Model(network(len(data.classes)))
    cost, optimizer = GeneralizedCost(CrossEntropyMulti()), Adam(learning_rate=0.002)
    times = model.benchmark(data.train, cost=cost, optimizer=optimizer, niterations=args.iterations)
    model.benchmark(data.train, inference=True, niterations=args.iterations)
    callbacks = Callbacks(model, progress_bar=args.progress_bar)
    costs = model.fit(data.train, cost, optimizer, args.epochs, callbacks).costs
    accuracy = model.eval(data.test, Accuracy())
    rows.append(f"{name:8}{times['iteration']['median']:10.2f}{costs[0]:12.5f}{accuracy:15.2%}")

print("\nbackend  ms a step  first cost  test accuracy", *rows, sep="\n")
