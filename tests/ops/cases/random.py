"""Dropout. Every backend must draw the reference's very mask, in any layout."""

from tests.ops.case import Case, Refusal, op

OWN_MASKS = "its masks are other ones"

CASES = [
    op("dropout", (2, 19, 3, 5), p=0.25).but(torch=OWN_MASKS),
    op("dropout", (3, 23333), p=0.5).but(torch=OWN_MASKS),
    op("dropout", (), p=0.01).but(torch=OWN_MASKS),
    op("dropout", (3, 37), p=1.0),
    op("dropout", (3, 37), training=False),
    Case("dropout-twice", lambda F, x: [F.dropout(x), F.dropout(x)], [(3, 37)], torch=OWN_MASKS),
]

REFUSALS = [Refusal(op("dropout", (3,), p=1.5), "p is a probability")]
