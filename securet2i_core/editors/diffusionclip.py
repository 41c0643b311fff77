"""DiffusionCLIP (Kim et al., 2022): invert with the backbone, decode with a fine-tuned copy."""

from securet2i_core.editors.pixel import PixelEditor


class DiffusionClip(PixelEditor):
    """The default behavior of `PixelEditor`."""
