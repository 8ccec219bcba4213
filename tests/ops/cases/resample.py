"""Interpolation and adaptive pooling."""

from hypothesis import strategies as st

from tests.ops.case import Refusal, op

X = (2, 19, 5, 6)

CASES = [
    op("interpolate", X, scale_factor=2),
    op("interpolate", X, size=(7, 4)),
    op("interpolate", X, scale_factor=1.7, mode="nearest-exact"),
    op("interpolate", X, size=(3, 4), mode="area"),
    op("interpolate", X, scale_factor=(2.5, 0.7), mode="bilinear"),
    op("interpolate", X, size=(9, 1), mode="bilinear", align_corners=True),
    op("interpolate", X, size=(11, 4), mode="bicubic"),
    op("interpolate", X, scale_factor=2, mode="bicubic", align_corners=True),
    op("interpolate", (2, 3, 7), size=12, mode="linear"),
    op("interpolate", (1, 2, 3, 4, 2), scale_factor=1.5, mode="trilinear"),
    op("adaptive_avg_pool2d", X, output_size=1),
    op("adaptive_avg_pool2d", X, output_size=(3, None)),
    op("adaptive_avg_pool2d", (3, 5, 6), output_size=7),
    op("adaptive_avg_pool1d", (2, 3, 12), output_size=4),
    op("adaptive_avg_pool3d", (1, 2, 5, 4, 3), output_size=2),
    op("adaptive_max_pool1d", (2, 3, 11), output_size=4),
    op("adaptive_max_pool2d", (2, 3, 5, 6), output_size=(3, 2)),
    op("adaptive_max_pool3d", (1, 2, 5, 4, 3), output_size=2),
]

REFUSALS = [
    Refusal(op("interpolate", X), "either size or scale_factor"),
    Refusal(op("interpolate", X, size=3, mode="lanczos"), "the mode is one of"),
    Refusal(op("interpolate", X, size=3, mode="linear"), "'linear' does not suit"),
    Refusal(op("interpolate", X, size=3, align_corners=False), "has no align_corners"),
    Refusal(op("interpolate", X, scale_factor=0.1), "integers of at least 1"),
    Refusal(op("adaptive_avg_pool2d", (3, 4), output_size=1), "needs 2 spatial axes"),
]


@st.composite
def resizings(draw):
    sides = st.tuples(st.integers(2, 12), st.integers(2, 12))
    factors = st.tuples(*[st.sampled_from([0.5, 0.75, 1, 1.5, 2, 2.05, 3.3])] * 2)
    target = draw(
        st.fixed_dictionaries({"size": sides}) | st.fixed_dictionaries({"scale_factor": factors})
    )
    mode = draw(st.sampled_from(["nearest", "nearest-exact", "area", "bilinear", "bicubic"]))
    corners = draw(st.booleans()) if mode.startswith("bi") else None
    return op("interpolate", (1, 2, *draw(sides)), mode=mode, align_corners=corners, **target)


DRAWN = {"interpolate": resizings()}
