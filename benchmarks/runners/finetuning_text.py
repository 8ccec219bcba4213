"""Both sides of `benchmarks.finetune_text`. A turn of 0 steps is a test."""

import itertools

import numpy as np

from benchmarks.runners.finetuning import with_tests
from benchmarks.runners.ours import InTurns
from neonish.backends import gen_backend
from neonish.data import load
from neonish.models import finetune, recipes, text_options
from neonish.optimizers.schedules import Progress
from neonish.transforms import Accuracy

BATCH_SIZE = 32


def _prepare(turns, model, data, encoding, samples, epochs, seed):
    """The data, neonish's model, and the optimizer of its default recipe."""
    loaded = load(data, batch_size=BATCH_SIZE, seed=seed, encoding=encoding, **text_options(model))
    train = loaded.train
    for part in (train, loaded.held_out) if samples else ():
        part._rows = np.random.RandomState(0).permutation(part._rows)[:samples]
        part.ndata = len(part._rows)
    net = finetune.model_for(model, loaded)
    turns.notes["epoch_steps"] = train.nbatches
    recipe = recipes.fine_tuning_recipe(net).overridden(epochs=epochs)
    return loaded, net, recipe.make_optimizer(train.nbatches)


def _evenly_spaced(batches, count, length_of):
    by_length = sorted(batches, key=length_of)
    return [by_length[int((place + 0.5) * len(by_length) / count)] for place in range(count)]


def _tokens(batch):
    return batch[0].values.size


def _served(epoch, count, turns, length_of):
    """Turn by turn the batches of `epoch(number)`, or a cycle of `count` of epoch 0's."""
    batches = itertools.chain.from_iterable(map(epoch, itertools.count()))
    if count:
        batches = itertools.cycle(_evenly_spaced(epoch(0), count, length_of))
    for steps in turns:
        yield from itertools.islice(batches, steps)


def ours(turns, threads, batches, **recipe):
    gen_backend("mkl", rng_seed=recipe["seed"], threads=threads)
    data, model, optimizer = _prepare(turns, **recipe)
    paced = with_tests(
        turns, lambda: float(model.eval(data.held_out.sorted_by_length(), Accuracy()))
    )
    if batches:
        timed = _evenly_spaced(data.train.batches(0), batches, _tokens)
        shapes = [{x.values.shape for x, _ in some} for some in (timed, data.train.batches(0))]
        turns.notes["share_of_shapes"] = len(shapes[0]) / len(shapes[1])
    served = InTurns(data.train, paced)
    served.batches = lambda *_: _served(data.train.batches, batches, paced, _tokens)
    model.fit(served, recipes.cost_for(data), optimizer, 1)


def transformers(turns, threads, batches, **recipe):
    import torch
    from transformers import AutoModelForSequenceClassification
    from transformers.trainer_pt_utils import LengthGroupedSampler

    def samples(part):
        rows = (zip(*x, t, strict=True) for x, t in part.batches())
        return [(ids[:length], label) for ids, length, label in itertools.chain(*rows)]

    def in_batches(rows):
        for first in range(0, len(rows), BATCH_SIZE):
            ids, labels = zip(*rows[first : first + BATCH_SIZE], strict=True)
            tensors = [torch.from_numpy(one).long() for one in ids]
            padded = torch.nn.utils.rnn.pad_sequence(tensors, True, model.config.pad_token_id)
            real = np.arange(padded.shape[1]) < np.array(list(map(len, ids)))[:, None]
            labels = torch.tensor(np.array(labels)).long()
            yield {"input_ids": padded, "attention_mask": torch.from_numpy(real), "labels": labels}

    def epoch(number):
        order = LengthGroupedSampler(BATCH_SIZE, lengths=[len(ids) for ids, _ in training])
        return in_batches([training[row] for row in order])

    @torch.inference_mode()
    def accuracy():
        model.eval()
        held = in_batches(sorted(samples(data.held_out), key=lambda row: len(row[0])))
        hits = [model(**batch).logits.argmax(1) == batch["labels"] for batch in held]
        return torch.cat(hits).float().mean().item()

    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    torch.manual_seed(recipe["seed"])
    gen_backend("cpu")
    data, _, like = _prepare(turns, **recipe)
    training = samples(data.train)
    model = AutoModelForSequenceClassification.from_pretrained(
        recipe["model"], num_labels=len(data.classes)
    )
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, like.weight_decay), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    served = _served(epoch, batches, with_tests(turns, accuracy), lambda b: b["input_ids"].numel())
    for step, batch in enumerate(served):
        like.advance_to(Progress(step=step))
        for group in optimizer.param_groups:
            group["lr"] = like.current_rate
        model.train()(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
