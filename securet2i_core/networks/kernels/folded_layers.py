"""Inference-only layers with folded weights, equal to the originals up to rounding.

A network with folded layers cannot be trained or saved."""

from collections.abc import Sequence

import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from securet2i_core.networks.kernels.attention import compute_attention
from securet2i_core.utils.device import get_memory_format


def fold_layers(network: nn.Module) -> None:
    """Replace upsamplers, residual blocks and single-head attention with folded layers in place."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is Upsample2D and child.use_conv and child.norm is None:
                setattr(parent, name, _FoldedUpsampler(child.conv))
            elif isinstance(child, ResnetBlock2D) and _is_foldable_resnet(child):
                setattr(parent, name, _InPlaceResnet(child))
            elif isinstance(child, Attention) and _is_foldable_attention(child):
                setattr(parent, name, _FoldedAttention(child))


def _is_foldable_resnet(block: ResnetBlock2D) -> bool:
    return (
        isinstance(block.nonlinearity, nn.SiLU)
        and block.time_emb_proj is not None
        and (block.time_embedding_norm, block.output_scale_factor) == ("default", 1)
        and not (block.up or block.down or block.skip_time_act)
    )


def _is_foldable_attention(layer: Attention) -> bool:
    is_standard = layer.residual_connection and layer.use_bias and layer.rescale_output_factor == 1
    return bool(layer.heads == 1 and layer.group_norm and is_standard)


class _FoldedUpsampler(nn.Module):
    """Nearest-neighbor 2x upsampling and a 3x3 convolution, as one transposed convolution.

    It needs 4/9 of the multiplications. Any other `output_size` uses the original convolution."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        summed = F.avg_pool2d(F.pad(conv.weight, (1, 1, 1, 1)), 2, 1, divisor_override=1)
        kernel = summed.flip(2, 3).transpose(0, 1).contiguous(memory_format=get_memory_format())
        self.kernel, self.conv = nn.Parameter(kernel, requires_grad=False), conv

    def forward(self, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        if output_size is not None and list(output_size) != [2 * size for size in x.shape[2:]]:
            return self.conv(F.interpolate(x, tuple(output_size)))
        return F.conv_transpose2d(x, self.kernel, self.conv.bias, stride=2, padding=1)


class _FoldedAttention(nn.Module):
    """Single-head attention with the key and output projections folded into the query and value."""

    def __init__(self, layer: Attention) -> None:
        super().__init__()
        to_q, to_k, to_v, to_out = layer.to_q, layer.to_k, layer.to_v, layer.to_out[0]
        scaled_key = to_k.weight.T * len(to_k.weight) ** -0.5
        self.norm = layer.group_norm
        self.query = nn.ParameterList(
            [scaled_key @ to_q.weight, scaled_key @ to_q.bias]
        ).requires_grad_(False)
        self.value = nn.ParameterList(
            [to_out.weight @ to_v.weight, to_out(to_v.bias)]
        ).requires_grad_(False)

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        tokens = self.norm(x).flatten(2).mT.contiguous().unsqueeze(1)
        attended = compute_attention(
            F.linear(tokens, *self.query), tokens, tokens, scale=1
        ).squeeze(1)
        return F.linear(attended, *self.value).mT.reshape(x.shape).add_(x)


class _InPlaceResnet(nn.Module):
    """A `ResnetBlock2D` that uses in-place activations and additions."""

    def __init__(self, block: ResnetBlock2D) -> None:
        super().__init__()
        self.norm1, self.norm2, self.time = block.norm1, block.norm2, block.time_emb_proj
        self.shortcut = block.conv_shortcut or nn.Identity()
        self.conv1, self.conv2 = block.conv1, block.conv2

    def forward(self, x: Tensor, temb: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x), inplace=True))
        h += self.time(F.silu(temb))[:, :, None, None]
        return self.conv2(F.silu(self.norm2(h), inplace=True)).add_(self.shortcut(x))
