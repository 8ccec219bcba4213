"""Make a kernel of a oneDNN primitive."""

from __future__ import annotations

from collections.abc import Sequence

from neonish.backends.mkl.dnnl import Arg, Primitive
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.layout import Layout, round_up


def dnnl_kernel(
    primitive: Primitive,
    inputs: Sequence[Arg | None],
    outputs: Sequence[Arg],
    input_layouts: Sequence[Layout] = (),
    output_layouts: Sequence[Layout] = (),
    unwanted: Arg | None = None,
) -> Kernel:
    """`inputs` and `outputs` say which argument each of the node's buffers is.

    `unwanted` is a result that the primitive insists on writing. It goes to scratch.
    """
    own_bytes = round_up(primitive.scratch_bytes, 64)
    unwanted_bytes = primitive.dnnl.nbytes(primitive.memory(unwanted)) if unwanted else 0

    def bind(o: Operands) -> list[Call]:
        pairs = (*zip(inputs, o.inputs, strict=False), *zip(outputs, o.outputs, strict=True))
        buffers = {arg: buffer for arg, buffer in pairs if arg}
        if unwanted:
            buffers[unwanted] = o.scratch.part(own_bytes, unwanted_bytes)
        return [primitive.bind(buffers, o.scratch)]

    return Kernel(
        f"onednn:{primitive.implementation}",
        bind,
        input_layouts,
        output_layouts,
        own_bytes + unwanted_bytes,
        sources=[primitive],
        slow_because=primitive.slow_because,
    )
