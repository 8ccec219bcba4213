"""Run a program compiled and eagerly, in lock step, and compare what each step gives.

Each eager step starts from the tensors that the compiled step started from, so errors do not add up
and the bound can be tight. A step beyond the bound is excused only by Monte Carlo arithmetic: the
eager program runs again with noise of float32's size on every sum, and the very elements that
differ must move that far. So a ReLU or a max-pooling near a tie excuses the gradients that it
feeds and no others.
"""

from contextlib import nullcontext
from functools import cache

import numpy as np

import neonish
from neonish import Trainer, autograd, hybridize
from neonish.backends import create_backend
from neonish.backends.cpu import CpuBackend
from neonish.callbacks import Callback
from tests.programs.drawing import Program

UNIT = 2.0**-24  # float32's unit roundoff
BOUND = 2e-5  # of the largest element of a result, or of a tensor's change in one step
NOISE, NOISY_RUNS = 4 * UNIT, 24
_SUMS = "conv", "linear", "matmul", "norm", "sum", "recurrent", "attention", "avg_pool"
_SATURATING = "tanh", "sigmoid", "softmax"  # whose gradients then cancel


class Difference(Exception):
    pass


class Log:
    """For each step: the tensors before it, and its results together with the tensors after it."""

    def __init__(self, program, leader=None):
        self.program, self.leader, self.before, self.after = program, leader, [], []

    def begin(self):
        if self.before:
            self.program.change()
        if self.leader:
            for name, tensor in self.program.tensors().items():
                tensor.set(self.leader.before[len(self.before)][name])
        self.before.append(self._read())

    def end(self, **results):
        self.after.append(self._read() | {k: np.asarray(v) for k, v in results.items()})

    def _read(self):
        return {name: tensor.get() for name, tensor in self.program.tensors().items()}


class _Logging(Callback):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def on_minibatch_begin(self, callback_data, model, epoch, minibatch):
        self.log.begin()

    def on_minibatch_end(self, callback_data, model, epoch, minibatch):
        self.log.end()


def _fit(program, log):
    arguments = program.batches, program.cost, program.optimizer, 1, [_Logging(log)]
    history = program.model.fit(*arguments, audit=program.audited)
    for results, cost in zip(log.after, history.costs, strict=True):
        results["cost"] = np.asarray(cost)


def _train(program, log):
    model, trainer = program.model, Trainer(program.model, program.optimizer)

    def step(x, t):
        with autograd.record():
            loss = program.cost(model(x), t)
        loss.backward()
        trainer.step()
        return loss

    run = hybridize(step) if program.path == "hybridized step" else step
    model.hybridize(program.path == "hybridized model")
    for batch in program.batches:
        log.begin()
        log.end(cost=run(*batch))


def _predict(program, log, predict):
    for _ in range(2):
        log.begin()
        log.end(outputs=predict(program.batches[0][0]))


@cache
def _backend(name, threads):
    return create_backend(name, rng_seed=0, threads=threads)


def run_compiled(program, backend_name):
    checks = nullcontext() if program.audited else neonish.unchecked()
    with _backend(backend_name, program.threads), checks:
        program.start()
        log = Log(program)
        (_fit if program.path == "fit" else _train)(program, log)
        _predict(program, log, program.model.get_outputs)
    return log


class _Noisy(CpuBackend):
    """float64, in which each sum is about as wrong as in float32."""

    def execute(self, node, inputs):
        outputs = super().execute(node, inputs)
        is_sum = any(word in node.op for word in _SUMS)
        if is_sum or node.op in _SATURATING:
            for output in (y for y in outputs if y.dtype.kind == "f" and y.size):
                y = output.get()
                scale = np.abs(y) + is_sum * np.sqrt(np.mean(y * y))
                output.set(y + NOISE * scale * self.rng.standard_normal(y.shape))
        return outputs


def run_eagerly(leader, noise_seed=None):
    """Nothing here is traced, but for the shapes in `start`."""
    kind = CpuBackend if noise_seed is None else _Noisy
    with kind(rng_seed=noise_seed or 0, datatype=np.float64):
        program = Program(leader.program.seed)
        program.start()
        log, model = Log(program, leader), program.model
        for x, t in program.batches:
            log.begin()
            with autograd.record():
                loss = program.cost(model(x), t)
            trained = [p for p in model.parameters() if not p.frozen]
            program.optimizer.update(trained, autograd.gradients(loss, trained))
            log.end(cost=loss)
        _predict(program, log, model)
    return log


def _excesses(compiled, exact):
    """By step and name: how far each element is beyond the bound, where any is."""
    for step, (got, right) in enumerate(zip(compiled.after, exact.after, strict=True)):
        before = exact.before[step]
        moves = {
            k: np.abs(right[k] - before[k]).max() for k in before if right[k].dtype.kind == "f"
        }
        for name, values in right.items():
            if values.dtype.kind != "f":
                if not np.array_equal(got[name], values):
                    raise Difference(f"step {step}: {name} is {got[name]}, and eagerly {values}")
                continue
            # A cross-entropy near 0 is the logarithm of a sum near 1, and has that sum's rounding.
            rounded = np.maximum(values, 1) if name == "cost" else np.abs(values)
            bound = BOUND * moves.get(name, np.abs(values).max()) + 4 * UNIT * rounded
            excess = np.asarray(np.abs(got[name] - values) - bound)
            if not (excess <= 0).all():
                yield step, name, excess


def compare(seed, backend_name="mkl"):
    """Raise if the program of `seed` differs. Return whether rounding had to excuse anything."""
    compiled = run_compiled(Program(seed), backend_name)
    exact = run_eagerly(compiled)
    suspects = list(_excesses(compiled, exact))
    needs_excuse = bool(suspects)
    for noise_seed in range(NOISY_RUNS):
        if not suspects:
            return needs_excuse
        noisy = run_eagerly(compiled, noise_seed)
        for step, name, excess in suspects:
            moved = np.abs(noisy.after[step][name] - exact.after[step][name])
            excess *= ~(excess <= 2 * moved)
        suspects = [suspect for suspect in suspects if not (suspect[2] <= 0).all()]
    if suspects:
        step, name, excess = suspects[0]
        at = np.unravel_index(np.argmax(excess), np.shape(excess))
        got, right = (log.after[step][name][at] for log in (compiled, exact))
        raise Difference(f"step {step}: {name}{list(map(int, at))} is {got}, and eagerly {right}")
    return needs_excuse
