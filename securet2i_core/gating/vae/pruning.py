"""Narrowing the encoder's last level: each layer is refitted to the stock layer's output."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from securet2i_core.descriptor.network import GROUP_SIZE
from securet2i_core.gating.vae.branches import MainPath
from securet2i_core.gating.vae.channels import LATE_MAIN_WIDTH, TRIGGERS_PER_GROUP
from securet2i_core.gating.vae.regression import SPATIAL, fit_conv, fit_norm
from securet2i_core.gating.vae.selection import ChannelSelection, measure_costs, select_channels
from securet2i_core.networks.vae_topology import LastLevel

COST_IMAGE_COUNT = 12


@torch.no_grad()
def prune_level(level: LastLevel, main: MainPath, features: Tensor) -> Tensor:
    """Fill `main` so that it approximates `level` on the trunk's `features`.

    Returns the stock level's moments for them."""
    costs = measure_costs(level, features[:COST_IMAGE_COUNT])
    readers = [costs[norm] for norm in (*(r.norm1 for r in level.resnets), level.norm_out)]
    stream = select_channels(readers, main.widths.stream, late_readers=readers[3:])
    _copy_conv(level.downsampler.conv, main.entry, slice(None), stream)
    teacher = level.downsampler(features)
    student = stream.apply(teacher)

    for index, (stock, narrow) in enumerate(zip(level.resnets, main.resnets, strict=True)):
        if index == 2:
            main.stream_std, main.stream_mean = torch.std_mean(student, SPATIAL)
        if index == 3:
            stream = stream.truncate(LATE_MAIN_WIDTH)
            student = student[:, :LATE_MAIN_WIDTH]
        hidden = select_channels([costs[stock.norm2]], narrow.conv1.out_channels)
        _copy_conv(stock.conv1, narrow.conv1, stream.source, hidden)
        _copy_conv(stock.conv2, narrow.conv2, hidden.source, stream)

        normalized = stock.norm1(teacher)
        teacher_hidden = stock.conv1(F.silu(normalized))
        activation = F.silu(fit_norm(narrow.norm1, student, normalized[:, stream.source]))
        student_hidden = fit_conv(narrow.conv1, activation, hidden.apply(teacher_hidden))

        normalized = stock.norm2(teacher_hidden)
        teacher = teacher + stock.conv2(F.silu(normalized))
        if index == 2:  # The descriptor takes the attention, so this block stands in for it.
            teacher = level.attention(teacher)
        activation = F.silu(fit_norm(narrow.norm2, student_hidden, normalized[:, hidden.source]))
        student = student + fit_conv(narrow.conv2, activation, stream.apply(teacher) - student)

    normalized = level.norm_out(teacher)
    outputs = level.conv_out(F.silu(normalized))
    removal_costs = costs[level.norm_out].removal[stream.source].view(-1, GROUP_SIZE)
    ranks = removal_costs.argsort(1).argsort(1).flatten()
    # A trigger's activation and kernel are both zero, so training gives neither a gradient.
    is_read = (ranks >= TRIGGERS_PER_GROUP).view(-1, 1, 1)
    main.head.conv.weight.copy_(level.conv_out.weight[:, stream.source] * is_read)
    activation = F.silu(fit_norm(main.head.norm, student, normalized[:, stream.source] * is_read))
    fit_conv(main.head.conv, activation, outputs)
    return level.quant_conv(outputs)


def _copy_conv(
    stock: nn.Conv2d, narrow: nn.Conv2d, inputs: Tensor | slice, outputs: ChannelSelection
) -> None:
    assert stock.bias is not None and narrow.bias is not None
    narrow.weight.copy_(stock.weight[outputs.source][:, inputs] * outputs.scale.view(-1, 1, 1, 1))
    narrow.bias.copy_(stock.bias[outputs.source] * outputs.scale + outputs.shift)
