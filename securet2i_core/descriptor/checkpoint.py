"""The descriptor's file: its weights, and descriptors of background images for calibration."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from upath import UPath

from securet2i_core.descriptor.network import DESCRIPTOR_SIZE, CopyDescriptor
from securet2i_core.networks.weights import load_tensors, save_tensors
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

DESCRIPTOR_FILE = "descriptor.safetensors"
SHIPPED_DESCRIPTOR = Path(__file__).with_name(DESCRIPTOR_FILE)
SUPPORTED_WIDTHS = (16, 32, 48, 64)
"""`gating.vae.channels` reserves enough of the encoder for the widest."""


@dataclass(frozen=True)
class DescriptorCheckpoint:
    """What `securet2i pretrain` produces."""

    network: CopyDescriptor
    background: Tensor
    """(N, 128) descriptors of images that are on no list."""

    @classmethod
    def load(cls, file: Path, name: str | None = None) -> DescriptorCheckpoint:
        """Read `file` onto the CPU. If `pretrain` did not write it, raise an error with `name`."""
        tensors = load_tensors(file)
        background, width = tensors.pop("background", None), len(tensors.get("stem.bias", ()))
        problem = f"{name or file}: not a descriptor that `securet2i pretrain` wrote"
        if background is None or background.shape[1:] != (DESCRIPTOR_SIZE,):
            raise UserError(f"{problem}: it has no (N, {DESCRIPTOR_SIZE}) `background` tensor")
        if width not in SUPPORTED_WIDTHS:
            raise UserError(f"{problem}: its width is {width}, not one of {SUPPORTED_WIDTHS}")
        network = CopyDescriptor(width)
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            raise UserError(f"{problem}: {error!s:.200}") from None
        return cls(network.eval().requires_grad_(False), background.float())

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> DescriptorCheckpoint:
        """As `load`, for the `content` of a file."""
        with storage.temporary_directory() as directory:
            (local_file := directory / DESCRIPTOR_FILE).write_bytes(content)
            return cls.load(local_file, name)

    @classmethod
    def from_directory(cls, directory: UPath) -> DescriptorCheckpoint:
        """Read the `DESCRIPTOR_FILE` of a local or remote directory."""
        return cls.load(storage.fetch_directory(directory) / DESCRIPTOR_FILE)

    def save(self, file: Path) -> None:
        """Write one safetensors file."""
        save_tensors(self.network.state_dict() | {"background": self.background.half()}, file)
