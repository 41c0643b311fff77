"""Half precision: its range, for constructed weights, and its emulation on any device."""

import math

import torch
from torch import Tensor, nn

FP16_LIMIT = 2.0**15
"""Largest magnitude of a constructed value: half of fp16's maximum, for headroom."""


def get_fp16_scale(magnitude: float) -> float:
    """Return the power of two that scales a positive `magnitude` to just below `FP16_LIMIT`."""
    _, exponent = math.frexp(magnitude)
    return math.ldexp(FP16_LIMIT, -exponent)


def emulate_dtype(network: nn.Module, dtype: torch.dtype) -> None:
    """Round an fp32 network's weights and every layer's output to `dtype`, overflow included. Sums
    stay in fp32, as they do inside real half-precision kernels."""

    def round_output(_module: nn.Module, _inputs: object, output: object) -> object:
        if isinstance(output, Tensor) and output.is_floating_point():
            return output.to(dtype).float()
        return output

    for parameter in network.parameters():
        parameter.data.copy_(parameter.data.to(dtype))
    for module in network.modules():
        module.register_forward_hook(round_output)
