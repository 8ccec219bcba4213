"""The frequencies of a Llama's rotary positions, from either layout of its config."""

from __future__ import annotations

import math

import numpy as np

from neonish.models.hub.settings import Settings, refuse_unsupported

#: The kinds of scaling, each with the keys that it has.
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def rotary_frequencies(settings: Settings, head_size: int) -> tuple[float, ...]:
    """In float32, as transformers has them: a position of 8,000 multiplies any difference."""
    # transformers 4 wrote rope_theta and rope_scaling, and 5 writes all into rope_parameters.
    key = "rope_scaling" if settings["rope_scaling"] else "rope_parameters"
    given = settings[key] and settings.checked(key, lambda v: isinstance(v, dict), "a mapping")
    given = {"rope_theta": settings.values.get("rope_theta", 10000.0)} | (given or {})
    kind = given.get("rope_type", given.get("type", "default"))
    refuse_unsupported(settings.name, {f"{key}.rope_type": kind}, {f"{key}.rope_type": list(_KEYS)})
    known = ("rope_theta", "rope_type", "type", *_KEYS[kind])
    others = {f"{key}.{name}": value for name, value in given.items() if name not in known}
    refuse_unsupported(settings.name, others, {f"{key}.partial_rotary_factor": [1]})

    rope = Settings(settings.name, given)
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies = 1 / (rope.positive("rope_theta") ** exponents.astype(float)).astype(np.float32)
    if kind == "linear":
        frequencies /= rope.positive("factor")
    elif kind == "llama3":
        # Pairs that turn often within the original length keep their frequency, those that turn
        # seldom are slowed by `factor`, and between the two there is a linear ramp.
        factor, low, high, length = map(rope.positive, _KEYS[kind])
        rope.checked("high_freq_factor", lambda _: high > low, "above low_freq_factor")
        kept = np.clip((length * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / factor
    return tuple(frequencies.tolist())
