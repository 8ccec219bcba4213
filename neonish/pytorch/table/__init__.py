"""ATen's ops, in terms of ours.

A translation takes every argument of the op's schema, in that order, so none can be dropped. It
raises `Unsupported` for a value that it does not honour. Its results are cast to the types that
PyTorch gives, and it may give None for one that is seldom used.

An op that is not here is expanded, if PyTorch itself defines it by other ops or if it is among
`DECOMPOSED`. What depends on no input, such as `arange`, is evaluated as the graph is captured.
"""

# ruff: noqa: F401 (each family adds its entries, and the rest is for the front end to import)
from torch._decomp import decomposition_table

from neonish.pytorch.table import elementwise, losses, recurrent, reductions, shapes
from neonish.pytorch.table.entries import DECOMPOSED, TABLE, our_dtype, overloads
from neonish.pytorch.table.layers import batch_norm_with_update
from neonish.pytorch.table.noise import RANDOM, draws

# For these, `torch._decomp` has a formula whose gradient is PyTorch's too.
DECOMPOSED.update(
    (op, decomposition_table[op])
    for op in overloads(
        "addcmul addcdiv lerp.Scalar lerp.Tensor glu celu im2col pixel_unshuffle channel_shuffle "
        "mse_loss smooth_l1_loss huber_loss nll_loss_forward nll_loss2d_forward "
        "_weight_norm_interface"
    )
)
