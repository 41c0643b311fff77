"""The editor classes, by name."""

from securet2i_core.editors.asyrp import Asyrp
from securet2i_core.editors.blended import Blended
from securet2i_core.editors.diffusionclip import DiffusionClip
from securet2i_core.editors.effdiff import EffDiff
from securet2i_core.editors.instructpix2pix import InstructPix2Pix
from securet2i_core.editors.pixel import PixelEditor

type AnyEditor = PixelEditor | InstructPix2Pix
"""An `Editor` that also implements both protocols of `editors.protocols`."""

PIXEL_EDITORS: dict[str, type[PixelEditor]] = {
    "diffusionclip": DiffusionClip,
    "asyrp": Asyrp,
    "effdiff": EffDiff,
    "blended": Blended,
}
"""The editors whose UNet the recipes can train."""
EDITORS: dict[str, type[AnyEditor]] = {**PIXEL_EDITORS, "instructpix2pix": InstructPix2Pix}
