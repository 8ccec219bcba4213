"""The time loop of recurrent layers."""

import numpy as np
from hypothesis import strategies as st

from neonish.ops.recurrent import CELLS, recurrent
from tests.ops.case import Case, Refusal, integers, weights


def on_torch(cell, reverse, activation, gate_activation):
    """PyTorch's own cells where it has them, one row and step at a time."""

    def run(a, weight, state, lengths, u=None):
        import torch

        functions = {"identity": torch.clone, "relu": torch.relu}
        f, s = (functions.get(n) or getattr(torch, n) for n in (activation, gate_activation))
        H, eye = weight.shape[1], torch.eye(len(weight), dtype=a.dtype)

        def step(a, state):
            if cell == "rnn":
                return f(a + state @ weight.T)
            if cell == "lstm":  # PyTorch puts the candidate before the output gate
                order = torch.arange(4 * H).reshape(4, H)[[0, 1, 3, 2]].ravel()
                return torch.hstack(
                    torch.lstm_cell(a, state.split(H, 1), eye[order], weight[order])
                )
            if cell == "gru_reset_after":
                bias = torch.cat([u.new_zeros(2 * H), u])
                return torch.gru_cell(a, state, eye, weight, 0 * bias, bias)
            r, z = s(a[:, : 2 * H] + state @ weight[: 2 * H].T).split(H, 1)
            return torch.lerp(state, f(a[:, 2 * H :] + (r * state) @ weight[2 * H :].T), z)

        y, finals = a.new_zeros((*a.shape[:2], H)) + 0 * a.sum() * weight.sum(), []
        for row, length in enumerate(lengths.tolist()):
            current = state[row : row + 1]
            for t in range(length)[:: -1 if reverse else 1]:
                current = step(a[row : row + 1, t], current)
                y[row, t] = current[0, :H]
            finals.append(current)
        return y, torch.cat(finals)

    return run


def case(cell, N, T, H, reverse=False, padded=True, activation="tanh", gate_activation="sigmoid"):
    attrs = {"reverse": reverse, "activation": activation, "gate_activation": gate_activation}
    widths = CELLS[cell]
    lengths = np.array([T, 0, 1, *range(T, T - N, -1)])[:N] % (T + 1) if padded else np.full(N, T)
    inputs = [
        (N, T, widths.gates * H),
        weights(widths.gates * H, H),
        (N, widths.state * H),
        lengths,
    ]
    return Case(
        "-".join(["recurrent", cell, activation, *["reverse"] * reverse, *["padded"] * padded]),
        lambda F, *tensors: recurrent(*tensors, cell=cell, **attrs),
        inputs + [(H,)] * (cell == "gru_reset_after"),
        torch=on_torch(cell, **attrs),
        kinks=activation == "relu",
    )


def with_nan(cell):
    spoiled = case(cell, 2, 3, 5, padded=False)
    a = np.random.default_rng(0).normal(size=spoiled.inputs[0])
    a[1, 1, 2] = np.nan
    return spoiled.named("nan").but(
        inputs=[a, *spoiled.inputs[1:]], not_smooth="not finite", torch="it spreads NaN further"
    )


def refused(message, *inputs, **attrs):
    return Refusal(Case("recurrent", lambda F, *x: recurrent(*x, **attrs), inputs), message)


CASES = [
    *(case(cell, 27, 4, 70) for cell in CELLS),  # every height of tile, and a ragged last vector
    *(case(cell, 5, 6, 17, reverse=True) for cell in CELLS),
    *(case(cell, 1, 1, 1, padded=False) for cell in CELLS),
    *(with_nan(cell) for cell in CELLS),
    # Too wide for the registers of a GPU's block
    *(case(cell, 4, 3, 132 + 79 * (cell == "rnn"), reverse=cell == "gru") for cell in CELLS),
    case("lstm", 131, 2, 16, padded=False),
    case("rnn", 3, 4, 9, activation="relu"),
    case("gru", 3, 4, 9, activation="identity", gate_activation="tanh"),
]

REFUSALS = [
    refused(r"lstm takes inputs of \(N, T, 4 \* H\)", (2, 3, 12), (12, 4), (2, 8), cell="lstm"),
    refused(r"the state is \(2, 8\)", (2, 3, 16), (16, 4), (2, 4), cell="lstm"),
    refused("2 rows need as many", (2, 3, 4), (4, 4), (2, 4), integers(3, high=2), cell="rnn"),
    refused("takes a bias", (2, 3, 12), (12, 4), (2, 4), cell="gru_reset_after"),
    refused("the cell is one of", (2, 3, 4), (4, 4), (2, 4), cell="elman"),
    refused("an activation is one of", (2, 3, 4), (4, 4), (2, 4), cell="rnn", activation="elu"),
]

DRAWN = {
    "recurrent": st.builds(
        case,
        st.sampled_from(list(CELLS)),
        *(st.integers(1, most) for most in (19, 4, 50)),
        reverse=st.booleans(),
    )
}
