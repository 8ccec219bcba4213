"""The audit of eager mode, and the diagnosis of a loss that is not finite."""

from __future__ import annotations

from collections.abc import Hashable
from time import perf_counter
from typing import Any

from neonish.backends.base import Backend
from neonish.checking.audit import DEFAULT_SHARE, LEAST_WORK, Sampler
from neonish.checking.blame import backend_error, data_error, model_error
from neonish.checking.checked import is_checking
from neonish.checking.environment import Environment
from neonish.checking.inspection import Inspection
from neonish.checking.non_finite import severity_of, state_error
from neonish.compiler.kernel import Kernel, Operands
from neonish.compiler.plan import Launcher
from neonish.core.context import context
from neonish.core.graph import Node, Origin
from neonish.core.op import OPS, communicates
from neonish.core.tape import Record
from neonish.core.tensor import Tensor
from neonish.errors import NumericalError

_STEP = "eager mode"
_ROUND_SECONDS = 0.05  # this much unspent budget means that every kernel in use has had its turn


class EagerAudit:
    """Launches one backend's eager ops, and rechecks those of layers and of autograd.

    The first launch of each kernel in each layer is audited. From then on the kernels take turns,
    within `DEFAULT_SHARE` of their time.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        #: Why a loss since the last update was not finite. The update's guard reports it.
        self.finding: NumericalError | None = None
        self._sampler = Sampler()
        self._seen: set[Hashable] = set()
        self._had_turn: set[int] = set()
        self._budget = 0.0  # seconds
        self._checks_all = False

    def reset(self) -> None:
        """Forget what has passed, since the kernels have changed."""
        self._seen.clear()

    def launch(self, node: Node, kernel: Kernel, operands: Operands) -> None:
        calls, origin = kernel.calls(operands), node.origin
        is_of_a_model = origin.layers or origin.phase != "fprop" or context.recording
        if not (is_of_a_model or self._checks_all) or kernel.name == "reference":
            return self.backend.launch(calls)
        start, key = perf_counter(), (origin, node.op, kernel.name)
        is_new = key not in self._seen
        is_due = (
            is_new or self._checks_all or (self._budget > 0 and id(kernel) not in self._had_turn)
        )
        if not is_due or communicates(node) or not is_checking():
            self.backend.launch(calls)
            self._budget += DEFAULT_SHARE * (perf_counter() - start)
            if self._budget > _ROUND_SECONDS:
                self._had_turn, self._budget = set(), 0
            return None

        inspection = Inspection(self.backend, Launcher(node, kernel, operands, [], calls))
        self.backend.launch(calls)
        work = None if self._checks_all else LEAST_WORK
        if fault := self._sampler.fault(inspection, _STEP, work, is_new):
            raise self._with_context(backend_error(fault), node)
        self._seen.add(key)
        self._had_turn.add(id(kernel))
        self._budget -= 0 if is_new else perf_counter() - start
        return None

    def look_at_loss(self, loss: Tensor) -> None:
        """Before `backward` frees the tape: if `loss` is not finite, note where that began."""
        if loss.source and self.finding is None and severity_of(loss):
            self.finding = self._explain(loss)

    def _explain(self, tensor: Tensor) -> NumericalError | None:
        """Walk back along the tape to the first op whose inputs are finite or external."""
        edge: Any = tensor.source
        while isinstance(edge, tuple) and (saved := (record := edge[0]).saved):
            given = [severity_of(x) for x in saved.inputs]
            node = _node_of(record)
            if not any(given):
                return self._with_context(
                    self._recheck(record) or model_error("the loss", node, _STEP), node
                )
            worst = given.index(max(given))
            edge = record.edges[worst]
            if edge is None or isinstance(edge, str):  # no gradient flows there
                data = data_error([("input", saved.inputs[worst].get())], node, _STEP)
                return self._with_context(data or model_error("the loss", node, _STEP), node)
            if isinstance(edge, Tensor):
                return self._with_context(state_error(edge, node, _STEP), node)
        return None

    def _recheck(self, record: Record) -> NumericalError | None:
        assert record.saved
        self._checks_all = True
        try:
            if OPS.get(record.op.name) is record.op:  # not a `tape_only` op
                self.backend.execute(_node_of(record), record.saved.inputs)
        except NumericalError as error:
            return error
        finally:
            self._checks_all = False
        return None

    def _with_context(self, error: NumericalError, node: Node) -> NumericalError:
        batches = (value.shape[0] for value in node.inputs if value.shape)
        error.environment = Environment.of(self.backend, next(batches, None))
        return error


def _node_of(record: Record) -> Node:
    saved = record.saved
    assert saved
    inputs, outputs = (tuple(x.value for x in side) for side in (saved.inputs, saved.outputs))
    return Node(record.op.name, inputs, outputs, saved.attrs, Origin(record.origin.layers))
