"""Faster CPU kernels for GroupNorm and attention, equal to the originals up to rounding."""

import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn

from securet2i_core.networks.kernels.attention import compute_attention

SLOW_GROUP_SIZES = range(8, 16)
"""Group sizes for which torch's CPU GroupNorm is several times slower in bf16 than in fp32."""


def use_cpu_kernels(network: nn.Module) -> None:
    """Switch layers to faster CPU kernels in place. The network can still be trained and saved."""
    for module in network.modules():
        if type(module) is nn.GroupNorm:
            if module.num_channels // module.num_groups in SLOW_GROUP_SIZES:
                module.__class__ = _Fp32GroupNorm
        elif isinstance(module, Attention) and module.group_norm and module.residual_connection:
            module.set_processor(_ImageAttention())


class _Fp32GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        weights = (self.weight.float(), self.bias.float())
        return F.group_norm(x.float(), self.num_groups, *weights, self.eps).to(x.dtype)


class _ImageAttention:
    """A diffusers attention processor that keeps the channels-last memory format."""

    def __call__(self, layer: Attention, x: Tensor, temb: object = None, **_: object) -> Tensor:
        """Attend over `x` (B, C, H, W). diffusers logs a warning unless `temb` is a parameter."""
        tokens = layer.group_norm(x).flatten(2).mT.contiguous()
        query, key, value = (
            project(tokens).unflatten(2, (layer.heads, -1)).transpose(1, 2)
            for project in (layer.to_q, layer.to_k, layer.to_v)
        )
        attended = compute_attention(query, key, value, scale=query.shape[-1] ** -0.5)
        residual = layer.to_out[0](attended.transpose(1, 2).flatten(2))
        return (x + residual.mT.reshape(x.shape)) / layer.rescale_output_factor
