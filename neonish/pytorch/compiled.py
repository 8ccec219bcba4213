"""What `torch.compile` gets back for each of its graphs.

Dynamo's graph may have symbolic sizes, and plans do not. So it is captured, compiled and compared
with PyTorch when it is called, once for each signature of its arguments.
"""

from __future__ import annotations

import re
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import torch
import torch.utils.checkpoint
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext

from neonish.backends import Backend, create_backend
from neonish.checking.checked import is_checking
from neonish.compiler.kernel import Unsupported
from neonish.core.locks import fork_safe_lock
from neonish.core.validity import RETRACES_TO_WARN
from neonish.errors import SlowPathWarning
from neonish.pytorch.capture import Recorder, refuse_exotic
from neonish.pytorch.checkpointing import has_other_hooks
from neonish.pytorch.comparison import compare
from neonish.pytorch.execution import Executable
from neonish.pytorch.graph import Graph, Ref, refuse_fallbacks
from neonish.pytorch.segment import Plans

NAME = "the compiled module"
MOST_SIGNATURES = 256
_form = attrgetter("__class__", "layout", "shape", "dtype", "requires_grad")

#: The calls in Dynamo's graphs that give no value, and have no effect that capturing misses.
_HARMLESS = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast", "setitem", "_assert_async"}
_HARMLESS |= {"_assert", "_assert_scalar", "_check", "_log_api_usage_once", "_check_with"}
#: And those that give one, but act on autograd, above the recorder.
_OF_AUTOGRAD = re.compile(r"requires_grad_|retain_grad|.*hook|grad|backward|.*_dual.*|.*_nesting")


@dataclass(frozen=True)
class Options:
    backend: Backend
    strict: bool

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        if unknown := given.keys() - {"backend", "precision", "strict"}:
            raise ValueError(f"the options are backend, precision and strict, not {min(unknown)!r}")
        backend, strict = given.get("backend", "mkl"), given.get("strict", False)
        if not isinstance(strict, bool):
            raise TypeError(f"the option strict is True or False, not {strict!r}")
        if not isinstance(backend, Backend):
            backend = _backend(backend, given.get("precision", "fp32"), torch.get_num_threads())
        if given.get("precision", backend.precision) != backend.precision:
            raise ValueError(f"the backend's precision is {backend.precision}, not that asked for")
        if backend.dtype != "float32":
            raise ValueError(f"the backend's datatype must be float32, not {backend.dtype}")
        return cls(backend, strict)


@cache
def _backend(name: str, precision: str, threads: int) -> Backend:
    # Most models need neither oneMKL nor oneDNN, which take 23 MB beside PyTorch's own copies.
    options = {"threads": threads, "on_demand": True} if name == "mkl" else {}
    return create_backend(name, precision=precision, **options)


class _Interpreter(torch.fx.Interpreter):
    """Runs Dynamo's graph for a recorder, and tells it which module each call belongs to."""

    def __init__(self, module: torch.fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(module)
        self.extra_traceback, self._recorder = False, recorder
        for node in module.graph.nodes:
            name = getattr(node.target, "__name__", str(node.target))
            if node.op in ("call_function", "call_method") and name not in _HARMLESS:
                is_effect = node.meta.get("example_value") is None and not node.users
                if is_effect or _OF_AUTOGRAD.fullmatch(name) or "inference_mode" in name:
                    raise Unsupported(f"it calls {name}")

    def run_node(self, node: torch.fx.Node) -> Any:
        stack = list(node.meta.get("nn_module_stack", {}).values())
        self._recorder.module = _readable(stack[-1][0]) if stack else ""
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator) or target is checkpoint:
            return self._recorder.opaque(target, *args, **kwargs)
        return super().call_function(target, args, kwargs)


def checkpoint(function: torch.fx.GraphModule, *args: Any) -> Any:
    """Dynamo's own op for this draws other dropout masks when it computes again."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


def _repair_checkpoints(root: torch.fx.GraphModule) -> None:
    for module in (one for one in root.modules() if isinstance(one, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                node.target, node.kwargs = checkpoint, {}
                module.recompile()


def _guard_hooks() -> None:
    """Have Dynamo trace again once a module, or all modules, get a hook, which it would ignore."""
    if context := TracingContext.try_get():
        module = InstructionTranslator.current_tx().import_source("torch.nn.modules.module")
        for kind in ("forward", "forward_pre", "backward", "backward_pre"):
            hooks = AttrSource(module, f"_global_{kind}_hooks")
            install_guard(hooks.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        for guard in list(context.guards_context.dynamo_guards):
            if guard.inner_create_fn() is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
                install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _readable(source: str) -> str:
    """Such as "fc.bias", for `L['self']._modules['fc']._parameters['bias']`."""
    words = re.findall(r"\w+", re.sub(r"\b[LG]\[", "", source))
    noise = {"self", "_modules", "_parameters", "_buffers", "getattr"}
    return ".".join(word for word in words if word not in noise)


class CompiledGraph:
    def __init__(self, module: torch.fx.GraphModule, options: Options) -> None:
        _repair_checkpoints(module)
        _guard_hooks()
        self._module, self._options = module, options
        self._plans = Plans(options.backend, NAME)
        self._known: OrderedDict[Hashable, Executable | None] = OrderedDict()  # None: in PyTorch
        self._warned: set[str] = set()
        self._latest_shapes: Hashable = None
        self._repeats = 0  # of compiling for those shapes
        self._lock = fork_safe_lock()
        placeholders = module.graph.find_nodes(op="placeholder")
        sources = (getattr(node, "_dynamo_source", None) for node in placeholders)
        self._names = [
            _readable(str(source.name)) if source else node.name
            for node, source in zip(placeholders, sources, strict=True)
        ]
        # Dynamo passes a Python float that it has seen change as a tensor.
        self._numbers = {
            i
            for i, node in enumerate(placeholders)
            if getattr(node.meta.get("example_value"), "dtype", None) == torch.float64
            and any(user.target == "item" for user in node.users)
        }
        self._positions: list[int] | None = None  # of the tensors, which Dynamo's guards fix
        self._latest: tuple[Hashable, Executable | None] = (), None

    def __call__(self, *args: Any) -> Any:
        if has_other_hooks():
            self._leave_to_pytorch("it is under hooks on saved tensors, which a plan has none of")
            return self._module(*args)
        if (positions := self._positions) is None:
            tensors = (i for i, x in enumerate(args) if isinstance(x, torch.Tensor))
            positions = self._positions = [i for i in tensors if i not in self._numbers]
        inputs = args if len(positions) == len(args) else [args[i] for i in positions]
        key, (latest_key, executable), is_new = self._key(args, inputs), self._latest, False
        if key != latest_key:
            with self._lock:
                if is_new := key not in self._known:
                    self._known[key] = self._compile(args, positions)
                    self._limit_cache(inputs)
                self._known.move_to_end(key)
                _, executable = self._latest = key, self._known[key]
        if executable is None or self._has_aliases(executable.graph, inputs):
            return self._module(*args)
        results = executable(inputs)
        if is_new:
            self._report_fallbacks(executable)
        return results

    def _limit_cache(self, inputs: Sequence[torch.Tensor]) -> None:
        shapes = tuple(x.shape for x in inputs if not x.is_nested)
        self._repeats = self._repeats + 1 if shapes == self._latest_shapes else 0
        self._latest_shapes = shapes
        if len(self._known) > MOST_SIGNATURES:
            self._known.popitem(last=False)
        elif self._repeats < RETRACES_TO_WARN:
            return
        self._warn(
            "cache",
            f"{NAME} is compiled again and again. Pad the inputs to fewer different shapes, and "
            "pass a number that changes as a tensor",
        )

    def _key(self, args: Sequence[Any], inputs: Sequence[torch.Tensor]) -> Hashable:
        """All that a capture depends on."""
        try:
            forms = tuple(map(_form, inputs)), tuple(map(torch.Tensor.stride, inputs))
        except RuntimeError:  # a tensor without sizes or strides, which is left to PyTorch
            return None
        others = () if len(inputs) == len(args) else args
        constants = (
            repr(x.item()) if i in self._numbers else x if isinstance(x, Hashable) else id(x)
            for i, x in enumerate(others)
            if i in self._numbers or not isinstance(x, torch.Tensor)
        )
        return forms, tuple(constants), torch.is_grad_enabled()

    def _compile(self, args: Sequence[Any], positions: Sequence[int]) -> Executable | None:
        inputs = [args[i] for i in positions]

        def all_arguments(tensors: Sequence[torch.Tensor]) -> list[Any]:
            given = dict(zip(positions, tensors, strict=True))
            return [given.get(i, x) for i, x in enumerate(args)]

        try:
            if torch.is_autocast_enabled("cpu"):
                raise Unsupported("it is under torch.autocast; see the option 'precision'")
            for x in inputs:
                if type(x) not in (torch.Tensor, torch.nn.Parameter):
                    raise Unsupported(f"it takes a {type(x).__name__}")
                refuse_exotic(x)
            recorder = Recorder(self._options.backend)
            interpreter = _Interpreter(self._module, recorder)
            refs = [Ref(tuple(x.shape), x.dtype, x.stride(), 0, x.requires_grad) for x in inputs]
            graph = recorder.capture(lambda *fakes: interpreter.run(*all_arguments(fakes)), refs)
        except Exception as error:  # if the code itself is at fault, PyTorch will say so
            self._leave_to_pytorch(str(error) if isinstance(error, Unsupported) else repr(error))
            return None
        if self._options.strict:
            refuse_fallbacks(graph, f"{NAME} is strict")
        parameters = [i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)]
        if torch.is_grad_enabled():  # backward must see changes, and these have no version counter
            parameters = [i for i in parameters if not inputs[i].is_inference()]
        executable = Executable(graph, self._plans, parameters)
        if is_checking():
            compare(
                executable,
                lambda tensors: self._module(*all_arguments(tensors)),
                inputs,
                [self._names[i] for i in positions],
                self._options.backend,
                NAME,
            )
        return executable

    def _has_aliases(self, graph: Graph, inputs: Sequence[torch.Tensor]) -> bool:
        """True if it writes to an input that aliases another, which the graph does not record."""
        if not graph.writes:
            return False
        memory = [x.untyped_storage().data_ptr() for x in inputs]
        if len(set(memory)) < len(memory):
            for i in graph.writes:
                if memory[i] and memory.count(memory[i]) > 1:
                    self._leave_to_pytorch("it changes an input that shares memory with another")
                    return True
        return False

    def _leave_to_pytorch(self, reason: str) -> None:
        if self._options.strict:
            raise NotImplementedError(f"{NAME} is strict, and a graph cannot be compiled: {reason}")
        self._warn(reason, f"a graph of {NAME} runs in PyTorch, for 100% of its time: {reason}")

    def _report_fallbacks(self, executable: Executable) -> None:
        seconds = executable.seconds
        for step in executable.graph.steps:
            if step.lacking:
                share = seconds[step.name] / sum(seconds.values())
                self._warn(
                    step.name,
                    f"{step.describe()} runs in PyTorch, and takes {share:.0%} of the time of its "
                    f"graph's forward pass: {step.lacking}",
                )

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(message, SlowPathWarning, stacklevel=2)
