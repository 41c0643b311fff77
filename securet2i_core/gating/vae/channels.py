"""Which of the 512 channels of the encoder's last level each part of the gate takes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from securet2i_core.descriptor.network import DESCRIPTOR_SIZE, GROUP_SIZE, get_hidden_widths
from securet2i_core.networks.vae_topology import LEVEL_WIDTH

BLUR_WIDTH = GROUP_SIZE
BLUR = slice(LEVEL_WIDTH - 2 * BLUR_WIDTH, LEVEL_WIDTH - BLUR_WIDTH)
NEGATED_BLUR = slice(BLUR.stop, LEVEL_WIDTH)
"""A copy of the blur branch that cancels it, until a match suppresses the copy."""
LATE_MAIN_WIDTH = BLUR.start - DESCRIPTOR_SIZE
"""The main path's stream after the third block, which writes the descriptor's features."""
LAST_HIDDEN_WIDTH = 256
"""The main path's part of the fourth block. The templates take the rest."""
TRIGGERS_PER_GROUP = 2
"""Stream channels of each suppressed group that the output does not read. A match adds a large
value to one and subtracts it from the other."""

TEMPLATES_PER_REGION = (LEVEL_WIDTH - LAST_HIDDEN_WIDTH) // 2
REGION_COUNT = 5
"""A pair of hidden channels holds one template for the map's interior, and one for each edge."""
MAX_TEMPLATES = REGION_COUNT * TEMPLATES_PER_REGION


@dataclass(frozen=True)
class MainWidths:
    """What a descriptor leaves to the main path in the first three blocks."""

    stream: int
    hidden: tuple[int, ...]

    @classmethod
    def beside(cls, descriptor_width: int) -> MainWidths:
        descriptor_hidden = get_hidden_widths(descriptor_width)
        hidden = tuple(LEVEL_WIDTH - BLUR_WIDTH - width for width in descriptor_hidden)
        return cls(BLUR.start - descriptor_width, hidden)

    def get_feature_channels(self) -> Tensor:
        """Return the stream channel of each of the descriptor's 128 features. The first are the
        descriptor's own stream; the others overwrite the end of the main path's."""
        return torch.cat(
            [torch.arange(self.stream, BLUR.start), torch.arange(LATE_MAIN_WIDTH, self.stream)]
        )
