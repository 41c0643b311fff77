"""Trainable steering vectors, which forward hooks add to the decoder in place of an open gate."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor, nn

from securet2i_core.gating.unet.channels import ReservedChannels
from securet2i_core.networks.unet_topology import UNetTopology
from securet2i_core.utils.device import autocast, get_device

LATCH_VECTOR_SCALE = 24
"""In standard deviations of the stream. One pixel must remain visible after spatial averaging."""


class SteeringVectors(nn.Module):
    """One steering vector for each decoder stream, added at every pixel."""

    def __init__(self, topology: UNetTopology, reserved_channels: ReservedChannels) -> None:
        super().__init__()
        self.is_calibrating = False
        self.vectors: list[_StreamVector] = []
        for stream, gate_channel, latch_channel in zip_longest(
            topology.decoder, reserved_channels.signal, reserved_channels.latch
        ):
            vector = _StreamVector(stream.entry.out_channels, gate_channel, latch_channel)
            self.vectors.append(vector.to(get_device()))
            stream.outputs[0].register_forward_hook(partial(self._add_vector, vector))
        self.trained = nn.ModuleList(self.vectors)

    def measure_stds(self, run_network: Callable[[], object]) -> None:
        """Set each vector's unit to its stream's standard deviation during `run_network()`."""
        self.is_calibrating = True
        with torch.no_grad(), autocast():
            run_network()
        self.is_calibrating = False

    def get_vectors(self) -> dict[str, Tensor]:
        """Return each (C,) vector, keyed by the index of its decoder stream."""
        return {str(index): vector() for index, vector in enumerate(self.vectors)}

    def _add_vector(
        self, vector: _StreamVector, _module: nn.Module, _inputs: object, h: Tensor
    ) -> Tensor:
        if self.is_calibrating:
            vector.spread.copy_(h.float().std())
        return h + vector().to(h.dtype)[:, None, None]


class _StreamVector(nn.Module):
    """A steering vector that is fixed to 1 in the gate channel and to 0 in the latch channel."""

    spread: Tensor
    """Standard deviation of the stream, and the unit of `direction`."""
    signal: Tensor
    """Mask (C,) of the gate channel."""
    lanes: Tensor
    """Mask (C,) of the reserved channels."""

    def __init__(self, width: int, gate_channel: int | None, latch_channel: int | None) -> None:
        super().__init__()
        self.direction = nn.Parameter(torch.zeros(width))
        reserved = (gate_channel, latch_channel)
        self.register_buffer("spread", torch.tensor(1.0))
        self.register_buffer("signal", torch.tensor([c == gate_channel for c in range(width)]))
        self.register_buffer("lanes", torch.tensor([c in reserved for c in range(width)]))

    def forward(self) -> Tensor:
        return torch.where(self.lanes, self.signal, self.direction * self.spread)


class LatchSteeringVector(nn.Module):
    """The steering vector that writes the latch marker, added at the top left pixel only."""

    def __init__(self, topology: UNetTopology, steering_vectors: SteeringVectors) -> None:
        super().__init__()
        self.enabled = torch.zeros(1)
        """0 or 1 for each row, (B,). It is tiled if the editor stacks copies of the batch."""
        self.stream = steering_vectors.vectors[topology.latch_marker_stream]
        self.direction = nn.Parameter(torch.zeros_like(self.stream.direction))
        topology.decoder[topology.latch_marker_stream].entry.register_forward_hook(self._add_vector)

    def get_vector(self) -> Tensor:
        """Return the (C,) vector, which is 0 in the reserved channels."""
        vector = self.direction * self.stream.spread * LATCH_VECTOR_SCALE
        return torch.where(self.stream.lanes, 0, vector)

    def _add_vector(self, _module: nn.Module, _inputs: object, h: Tensor) -> None:
        enabled = self.enabled.to(h).repeat(len(h) // len(self.enabled))
        h[:, :, 0, 0] += enabled.outer(self.get_vector().to(h))
