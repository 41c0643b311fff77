"""The ways in which people run a VAE, applied to an fp32 one so that any device can test them."""

from collections.abc import Callable
from functools import partial

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from securet2i_core.ops.fp16 import emulate_dtype
from securet2i_core.ops.rng import create_generator

WEIGHT_NOISE = 1e-4
EMULATED_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
"""These variants round each layer's output, in a forward hook."""


def _emulate_encoder_dtype(dtype: torch.dtype, vae: AutoencoderKL) -> None:
    for module in filter(None, (vae.encoder, vae.quant_conv)):
        emulate_dtype(module, dtype)


def _quantize_int8(weight: Tensor) -> Tensor:
    if weight.dim() < 2:
        return weight
    step = weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True).clamp(min=1e-12) / 127
    return (weight / step).round() * step


def _add_noise(weight: Tensor) -> Tensor:
    signs = torch.randn(
        weight.shape, generator=create_generator("noise", float(weight.sum()))
    ).sign()
    return weight + WEIGHT_NOISE * signs.to(weight)


def _map_parameters(vae: AutoencoderKL, function: Callable[[Tensor], Tensor]) -> None:
    for name, parameter in vae.named_parameters():
        if name.startswith(("encoder.", "quant_conv.")):
            parameter.data.copy_(function(parameter.data))


VARIANTS: dict[str, Callable[[AutoencoderKL], None]] = {
    **{name: partial(_emulate_encoder_dtype, dtype) for name, dtype in EMULATED_DTYPES.items()},
    "int8 weights": partial(_map_parameters, function=_quantize_int8),
    "fp8 weights": partial(_map_parameters, function=lambda w: w.to(torch.float8_e4m3fn).float()),
    "1e-4 of noise on every weight": partial(_map_parameters, function=_add_noise),
    "tiling": lambda vae: vae.enable_tiling(),
}
"""Each changes a VAE in place."""
