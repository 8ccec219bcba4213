from hypothesis import strategies as st

from tests.ops.case import Case, Refusal, integers


def einsum(subscripts, *inputs):
    return Case(f"einsum-{subscripts}", lambda F, *x: F.einsum(subscripts, *x), inputs)


CASES = [
    einsum("ab,cb->ac", (5, 19), (7, 19)),
    einsum("ba,bc", (19, 5), (19, 7)),
    einsum("nthd,nshd->nhts", (2, 5, 3, 4), (2, 6, 3, 4)),
    einsum("...ij,...jk->...ki", (2, 1, 3, 4), (5, 4, 2)),
    einsum("ni,oij,nj->no", (4, 3), (2, 3, 5), (4, 5)),
    einsum("i,j->ji", (3,), (4,)),
    einsum("ij,ij->", (3, 4), (3, 1)),
    einsum("iji->j", (3, 4, 3)),
    einsum("ii", (3, 3)),
    einsum(",Ba", (), (2, 3)),
    einsum("ij,jk", integers(3, 4, high=2**20), integers(4, 2, high=2**20)),
]

REFUSALS = [
    Refusal(einsum("ij,jk", (2, 3), (4, 5)), "do not fit"),
    Refusal(einsum("ij,jk", (2, 3)), "does not name the axes"),
    Refusal(einsum("i->ii", (2,)), "repeats, invents or drops"),
    Refusal(einsum("i1", (2, 3)), "is not of the form"),
    Refusal(einsum("ii", (2, 1)), "has no diagonal"),
]


@st.composite
def contractions(draw):
    sizes = {letter: draw(st.integers(1, 4)) for letter in "abcd"}
    inputs = draw(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=3))
    output = [c for c in draw(st.permutations(sorted({*"".join(inputs)}))) if draw(st.booleans())]
    shapes = [tuple(sizes[letter] for letter in letters) for letters in inputs]
    return einsum(f"{','.join(inputs)}->{''.join(output)}", *shapes)


DRAWN = {"einsum": contractions()}
