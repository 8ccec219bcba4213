"""Cut a long sum into parts, so that its rounding error does not grow (see c/long_sums.h)."""

from __future__ import annotations

from neonish.core.layout import ceil_div

LONGEST_CHAIN = 256  # additions to one running sum: equal terms then lose about 4e-6 at most
LONGEST_LIBRARY_CHAIN = 512  # terms, where oneDNN or BLAS adds one after the other


def parts_for(additions: int, wanted: int, most: int) -> int:
    """The least multiple of `wanted` parts that keeps each sum short enough, within `most`."""
    return max(wanted, min(wanted * ceil_div(additions, wanted * LONGEST_CHAIN), most))
