"""EffDiff (Starodubcev et al., 2023): encode by adding noise, and train on one step."""

from typing import Any, ClassVar

from securet2i_core.editors.pixel import PixelEditor


class EffDiff(PixelEditor):
    defaults: ClassVar[dict[str, Any]] = {
        "sampling": {"t0": 200, "train_steps": 1},
        "paper": {"learning_rate": 6e-6},
    }
    inverts = False
