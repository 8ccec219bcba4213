"""Both sides of `benchmarks.finetune`. A turn of 0 steps is a test."""

import numpy as np

from benchmarks.runners.ours import InTurns
from neonish.backends import gen_backend
from neonish.data import load
from neonish.layers import GeneralizedCost
from neonish.models import finetune, hub, image_options
from neonish.models.recipes import Recipe
from neonish.optimizers.schedules import Progress
from neonish.transforms import CrossEntropyMulti, Misclassification


def _prepare(turns, data, model, image_size, freeze, epochs):
    options = image_options(model, image_size)
    loaded = load(data, batch_size=32, seed=0, augment="flip", validation=0, **options)
    turns.notes["epoch_steps"] = loaded.train.nbatches
    recipe = Recipe("adam", 0.005 if freeze else 0.001, epochs=epochs)
    return loaded, recipe.make_optimizer(loaded.train.nbatches)


def with_tests(turns, accuracy):
    for steps in turns:
        if not steps:
            turns.notes["accuracy"] = accuracy()
        yield steps


def ours(turns, threads, **recipe):
    gen_backend("mkl", rng_seed=0, threads=threads)
    data, optimizer = _prepare(turns, **recipe)
    model = hub.pretrained(recipe["model"], len(data.classes), input_shape=data.shape)
    if recipe["freeze"]:
        finetune.freeze(model)
    paced = with_tests(turns, lambda: 1 - float(model.eval(data.held_out, Misclassification())))
    model.fit(InTurns(data.train, paced), GeneralizedCost(CrossEntropyMulti()), optimizer, 1)


def pytorch(turns, threads, **recipe):
    import torch
    from safetensors.torch import load_file

    from tests.pretrained.oracle import resnet

    def channels_last(x):
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

    def logits(x, training=False):
        return resnet(weights, channels_last(torch.from_numpy(x)), training)

    @torch.inference_mode()
    def accuracy():
        hits = [logits(x).argmax(1).numpy() == labels for x, labels in data.held_out.batches()]
        return float(np.concatenate(hits).mean())

    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    data, like = _prepare(turns, **recipe)
    stored = load_file(hub.fetch(recipe["model"], "model.safetensors"))
    weights = {name: channels_last(tensor.clone()) for name, tensor in stored.items()}
    weights["fc.weight"] = 0.01 * torch.randn(len(data.classes), stored["fc.weight"].shape[1])
    weights["fc.bias"] = torch.zeros(len(data.classes))
    names = [name for name in weights if name.endswith(("weight", "bias"))]
    trained = ["fc.weight", "fc.bias"] if recipe["freeze"] else names
    optimizer = torch.optim.Adam([weights[name].requires_grad_() for name in trained], fused=True)

    batches = InTurns(data.train, with_tests(turns, accuracy)).batches()
    for step, (x, labels) in enumerate(batches):
        like.advance_to(Progress(step=step))
        optimizer.param_groups[0]["lr"] = like.current_rate
        optimizer.zero_grad()
        y = logits(x, training=not recipe["freeze"])
        torch.nn.functional.cross_entropy(y, torch.from_numpy(labels).long()).backward()
        optimizer.step()
