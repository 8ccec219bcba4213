import numpy as np
import pytest

from neonish.models.generation.sampling import Sampling
from tests.pretrained.tiny import torch, transformers


@pytest.mark.parametrize(
    ("penalty", "temperature", "top_k", "top_p"),
    [(1, 1, None, None), (1, 0.7, 5, None), (1, 1, None, 0.8), (1.5, 2, 9, 0.6), (1, 1, 99, 0.01)],
)
def test_tokens_are_drawn_as_often_as_in_transformers(penalty, temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, 30).astype(np.float32)
    logits[4], earlier = -np.inf, [int(logits.argmax()), int(logits.argmin()), 7, 7]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or 30),
        transformers.TopPLogitsWarper(top_p or 1.0),
    ]
    scores = transformers.LogitsProcessorList(steps)(
        torch.tensor([earlier]), torch.tensor(logits)[None]
    )
    wanted = scores[0].softmax(0).numpy()

    sampling, rng, draws = (
        Sampling(penalty, temperature, top_k, top_p),
        np.random.default_rng(0),
        4000,
    )
    counts = np.bincount([sampling.draw(logits, earlier, rng) for _ in range(draws)], minlength=30)
    assert not counts[wanted == 0].any()
    assert (np.abs(counts - draws * wanted) <= 4 * np.sqrt(draws * wanted) + 1).all()
