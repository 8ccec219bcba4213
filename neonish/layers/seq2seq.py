"""An encoder and a decoder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from neonish import autograd, ops
from neonish.core.context import stateless
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.layers.containers import Branched
from neonish.layers.embedding import LookupTable
from neonish.layers.recurrent import Recurrent, States, recurrent_states


class Seq2Seq(Branched):
    """`layers` is [encoder, decoder]. The decoder starts from where the encoder ended.

    Its recurrent layer i takes the final h (never c) of the encoder's recurrent layer
    `decoder_connections[i]`, by default i.

    Training takes [x, z], where z is the target delayed by a step, with zeros first. Inference
    needs only x: the decoder starts from zeros and reads its own output, or if it has a
    `LookupTable` the most likely token. `decoder_shape`, the shape of a sample of z, says for how
    many steps. By default it is that of the first z seen, or else that of x.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        decoder_connections: Sequence[int] | None = None,
        name: str | None = None,
        decoder_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__(layers, name)
        if len(self.layers) != 2:
            raise ValueError(f"Seq2Seq takes [encoder, decoder], not {len(self.layers)} parts")
        self.decoder_connections, self.decoder_shape = decoder_connections, decoder_shape
        self._connections()

    def _connections(self) -> dict[Recurrent, Recurrent]:
        """For each recurrent layer of the decoder, the one that it starts from."""
        sources, targets = (_of_class(Recurrent, part) for part in self.layers)
        chosen = self.decoder_connections
        chosen = range(len(targets)) if chosen is None else chosen
        if not targets or len(chosen) != len(targets) or set(chosen) - set(range(len(sources))):
            raise ValueError(
                f"Seq2Seq: the connections {list(chosen)} do not suit {len(sources)} recurrent "
                f"layers in the encoder and {len(targets)} in the decoder"
            )
        connections = {target: sources[i] for target, i in zip(targets, chosen, strict=True)}
        for target, source in connections.items():
            given, taken = (len(one.directions) * one.output_size for one in (source, target))
            if given != taken:
                raise ValueError(
                    f"Seq2Seq: '{target.label}' has {taken} units, and cannot start from the "
                    f"{given} of '{source.label}'"
                )
        return connections

    def build(self, in_shape: Any) -> None:
        if self.decoder_shape is None:
            self.decoder_shape = in_shape[-1] if isinstance(in_shape, list) else in_shape

    def forward(self, inputs: Any) -> Tensor:
        x, z = inputs if isinstance(inputs, (list, tuple)) else (inputs, None)
        encoder, decoder = self.layers
        with recurrent_states({}) as encoded:
            encoder(x)
        states = {
            target: target.state_from(len(x), source.outputs_in(encoded[source]))
            for target, source in self._connections().items()
        }
        if z is not None and autograd.is_training():
            with recurrent_states(states):
                return decoder(z)
        if autograd.is_recording() and autograd.is_training():
            raise ValueError(
                f"layer '{self.label}': training needs [x, z], with z the target delayed by a "
                "step; a Text iterator gives that with get_prev_target=True"
            )
        assert self.decoder_shape is not None
        y = self._generate((len(x), *self.decoder_shape) if z is None else z.shape, states)
        y.lengths = None if z is None else z.lengths
        return y

    def _generate(self, shape: Sequence[int], states: States) -> Tensor:
        decoder = self.layers[1]
        reads_ids = bool(_of_class(LookupTable, decoder))
        rows, steps, *features = shape
        one_step = (rows, 1) if reads_ids and features != [1] else (rows, 1, *features)
        fed = ops.full(one_step, 0, "int32") if reads_ids else ops.full(one_step, 0)
        outputs = []
        with recurrent_states(states), stateless():
            for _ in range(steps):
                outputs.append(decoder(fed))
                fed = outputs[-1].argmax(-1).reshape(one_step) if reads_ids else outputs[-1]
        y = ops.concatenate(outputs, axis=1)
        if made_by := outputs[0].logits:
            y.logits = made_by[0], ops.concatenate([step.logits[1] for step in outputs], axis=1)
        return y


def _of_class(kind: type, root: Layer) -> list[Any]:
    return [layer for layer in root.walk() if isinstance(layer, kind)]
