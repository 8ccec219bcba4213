"""A wrong kernel in one HDF5 file: the node, its inputs, what it gave, and the library versions.

The file holds no code. Its root has the attribute `neonish_reproducer`, a JSON object, and the
groups `inputs` and `outputs`, whose arrays are named by position and have their logical shapes.
"""

from __future__ import annotations

import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import h5py
import numpy as np

import neonish
from neonish.backends import Backend, create_backend
from neonish.checking.environment import Environment
from neonish.checking.fault import Fault
from neonish.checking.inspection import Inspection, calls_of
from neonish.checking.reference_check import ReferenceCheck
from neonish.checking.regions import crop
from neonish.checking.rounding import Arithmetic
from neonish.compiler.kernel import Kernel
from neonish.compiler.plan import Launcher
from neonish.consistency.report import Report
from neonish.core.dtypes import as_dtype, storable
from neonish.core.graph import Node, Origin, Value
from neonish.core.layout import Layout
from neonish.core.op import OPS
from neonish.errors import BackendUnavailable, Step
from neonish.files.atomic import replacing
from neonish.formats.graph import decode_attribute, encode_attribute

__all__ = ["replay", "save_reproducer"]

ATTRIBUTE = "neonish_reproducer"
#: Version 2 adds a step that is a name or null, and the layout "filters". Version 3 adds the
#: kernel's own precision, and whether it rounds its operands. Version 4 renames a layout and
#: some kernels.
VERSION = 4
#: Their names up to version 3. A kernel's name can contain these, as in "convert:plain>blocked8".
_RENAMED: dict[str, Any] = {
    "plain": "contiguous",
    "blocked_product": "blocked_gemm",
    "direct_product": "direct_gemm",
    "sweep": "elementwise",
}
_LAYOUT_KINDS = "contiguous", "channels_last", "filters", "blocked"

Path = str | os.PathLike[str]


def save_reproducer(fault: Fault, path: Path) -> None:
    """Write a wrong kernel's file, which `neonish check FILE` replays on any machine."""
    if fault.evidence is None or not fault.evidence.outputs:
        raise ValueError("only the first fault of a step has a reproducer, and only a kernel's")
    backend, node, kernel, inputs, outputs = fault.evidence
    made = (value for member in node.members for value in member.outputs)
    numbers = {value: i for i, value in enumerate(dict.fromkeys((*node.inputs, *made)))}

    def described(one: Node) -> dict[str, Any]:
        return {
            "op": one.op,
            "inputs": [numbers[value] for value in one.inputs],
            "outputs": [numbers[value] for value in one.outputs],
            "attrs": {name: encode_attribute(item) for name, item in one.attrs.items()},
            "origin": one.origin,
            "body": [described(member) for member in one.body],
        }

    description = {
        "version": VERSION,
        "fault": fault.as_dict(),
        "backend": {
            "name": backend.name,
            "precision": backend.precision,
            "threads": backend.threads,
        },
        "kernel": {
            "name": kernel.name,
            **asdict(Arithmetic.of(backend, kernel)),
            "layouts": kernel.input_layouts,
        },
        "values": [[value.shape, value.dtype.name] for value in numbers],
        "node": described(node),
        "versions": _versions(backend),
    }
    with replacing(path) as temporary, h5py.File(temporary, "w") as file:
        file.attrs[ATTRIBUTE] = json.dumps(description)
        for group, arrays in (("inputs", inputs), ("outputs", outputs)):
            for i, array in enumerate(arrays):
                file[f"{group}/{i}"] = storable(array)


def is_reproducer(path: Path) -> bool:
    if not (os.path.isfile(path) and h5py.is_hdf5(path)):
        return False
    with h5py.File(path, "r") as file:
        return ATTRIBUTE in file.attrs


def replay(path: Path, backend: Backend | None = None) -> Report:
    """Run a reproducer's kernel again, by default on a backend like the one that it came from.

    Where that kernel does not exist, the recorded outputs are checked against float64.
    """
    case = _read(path)
    report = Report(notes=[f"Recorded with {_listed(case.versions)}"])
    try:
        backend = backend or create_backend(case.backend, **case.options)
    except BackendUnavailable as error:
        report.notes.append(f"The {case.backend} backend does not start here: {error}")
    if backend:
        report.notes.append(f"Replayed with {_listed(_versions(backend))}")
        report.environments[backend.name] = Environment.of(backend)
        kernels = list(backend.candidates(case.node, case.layouts))
        same = [kernel for kernel in kernels if kernel.name == case.kernel]
        for kernel in (same if backend.name == case.backend else kernels)[:1]:
            fault = _run(backend, kernel, case)
            report.nodes[backend.name] = 1
            report.faults += [fault] if fault else []
            if not fault:
                report.notes.append(f"The fault does not show here, with the kernel {kernel.name}.")
            return report
    report.notes.append(f"There is no kernel {case.kernel} here: judging its recorded outputs.")
    report.nodes[case.backend] = 1
    reference_check = ReferenceCheck(
        case.node, lambda v, region: crop(case.arrays[v], region), case.arithmetic
    )
    if verdict := reference_check.judge():
        details = {"kernel": case.kernel, "kind": "kernel", "mismatch": verdict.mismatch}
        problem = "the recorded result is wrong"
        report.faults.append(
            Fault.at(
                case.backend, case.step, case.node, verdict.members, problem=problem, **details
            )
        )
    return report


@dataclass(frozen=True)
class _Case:
    node: Node
    arrays: Mapping[Value, np.ndarray]
    layouts: tuple[Layout, ...]
    kernel: str
    arithmetic: Arithmetic
    backend: str
    options: dict[str, Any]
    step: Step
    versions: dict[str, str]


def _run(backend: Backend, kernel: Kernel, case: _Case) -> Fault | None:
    def allocated(values: Sequence[Value], layouts: Sequence[Layout]) -> list[Any]:
        return [backend.allocate(v.nbytes(one)) for v, one in zip(values, layouts, strict=True)]

    node, packing = case.node, kernel.packing
    operands = kernel.operands(
        allocated(node.inputs, kernel.input_layouts),
        allocated(node.outputs, kernel.output_layouts),
        backend.allocate,
    )
    for buffer, value, layout in zip(
        operands.inputs, node.inputs, kernel.input_layouts, strict=True
    ):
        backend.write(buffer, value, case.arrays[value], layout)
    backend.build([kernel])
    preparation = packing.bind(operands) if packing else ()
    launcher = Launcher(node, kernel, operands, preparation, kernel.bind(operands))
    inspection = Inspection(backend, launcher)
    backend.launch(calls_of([launcher]))
    return inspection.fault(case.step)


def _read(path: Path) -> _Case:
    with h5py.File(path, "r") as file:
        try:
            told = json.loads(file.attrs[ATTRIBUTE])
            if told["version"] not in range(1, VERSION + 1):
                raise ValueError(
                    f"its version is {told['version']!r}, and this one reads 1 to {VERSION}"
                )
            values = [
                Value(decode_attribute(shape), as_dtype(dtype)) for shape, dtype in told["values"]
            ]
            node = _node(told["node"], values)
            arrays = {
                value: _array(file[f"{group}/{i}"], value)
                for group, members in (("inputs", node.inputs), ("outputs", node.outputs))
                for i, value in enumerate(members)
            }
            kernel, backend = told["kernel"], told["backend"]
            layouts = tuple(map(_layout, kernel["layouts"]))
            if len(layouts) != len(node.inputs):
                raise ValueError("its layouts do not match its inputs")
            return _Case(
                node,
                arrays,
                layouts,
                kernel=re.sub(r"\w+", lambda m: _RENAMED.get(m[0], m[0]), str(kernel["name"])),
                arithmetic=Arithmetic(
                    kernel.get("precision", backend["precision"]),  # up to version 2, the same
                    int(kernel["tile"]),
                    bool(kernel.get("rounds_operands")),
                ),
                backend=backend["name"],
                options={"precision": backend["precision"], "threads": backend["threads"]},
                step=told["fault"]["step"],
                versions=dict(told["versions"]),
            )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is not a usable reproducer: {error}") from None


def _array(stored: h5py.Dataset, value: Value) -> np.ndarray:
    if stored.shape != value.shape or stored.is_virtual or stored.external:
        raise ValueError(f"{stored.name} does not hold a {value}")
    return np.asarray(stored[()]).astype(value.dtype)


def _layout(told: Sequence[Any]) -> Layout:
    kind, block = told
    kind = _RENAMED.get(kind, kind)
    if kind not in _LAYOUT_KINDS or block not in range(1, 257):
        raise ValueError(f"{told} is not a layout")
    return Layout(kind, int(block))


def _node(told: Mapping[str, Any], values: Sequence[Value]) -> Node:
    """Validate and build a node. Its attributes and shapes end up in generated C."""
    attrs = {decode_attribute(name): decode_attribute(item) for name, item in told["attrs"].items()}
    if "layout" in attrs:
        attrs["layout"] = _layout(attrs["layout"])
    layers, phase, forward_op = told["origin"]
    node = Node(
        decode_attribute(told["op"]),
        tuple(values[i] for i in told["inputs"]),
        tuple(values[i] for i in told["outputs"]),
        attrs,
        Origin(tuple(map(str, layers)), decode_attribute(phase), decode_attribute(forward_op)),
        tuple(_node(member, values) for member in told["body"]),
    )
    if node.body:
        known = set(node.inputs)
        for member in node.body:
            if member.body or not known.issuperset(member.inputs):
                raise ValueError(f"{member.op} reads what nothing has made")
            known.update(member.outputs)
        if not known.issuperset(node.outputs):
            raise ValueError(f"{node.op} does not make its outputs")
        return node
    if node.op not in OPS or OPS[node.op].communicates:
        raise ValueError(f"this version cannot run the op {node.op}")
    inferred = OPS[node.op].infer(*node.inputs, **attrs)
    shapes = [value.shape for value in (inferred if isinstance(inferred, tuple) else [inferred])]
    if shapes != [value.shape for value in node.outputs]:
        raise ValueError(f"the shapes of {node.op} do not fit together")
    return node


def _versions(backend: Backend) -> dict[str, str]:
    ours = {"neonish": neonish.__version__, "python": platform.python_version()}
    # The file is meant to be shared, and a library's folder can hold the user's name.
    libraries = {name: re.sub(r"/[^()]*/", "", told) for name, told in backend.describe().items()}
    return ours | {"platform": platform.platform()} | libraries


def _listed(versions: Mapping[str, str]) -> str:
    return "; ".join(f"{name} {version}" for name, version in versions.items())
