"""The fitted parts of a gate, and the directories that store them."""

from dataclasses import dataclass

import torch
from cachetools import LRUCache, cached
from torch import nn
from upath import UPath

from securet2i_core.descriptor.checkpoint import DescriptorCheckpoint
from securet2i_core.descriptor.network import CopyDescriptor
from securet2i_core.gating.vae.branches import BlurBranch, MainPath
from securet2i_core.gating.vae.channels import MainWidths
from securet2i_core.gating.vae.fitting import WEIGHTS_FILE
from securet2i_core.networks.weights import load_tensors
from securet2i_core.utils import storage
from securet2i_core.utils.device import get_device, get_memory_format


@dataclass(frozen=True)
class GateArtifacts:
    """The directories of the parts that depend on no list. Any worker can read them."""

    descriptor: UPath
    main_path: UPath
    blur_branch: UPath

    def load_descriptor(self) -> DescriptorCheckpoint:
        return DescriptorCheckpoint.from_directory(self.descriptor)

    def load_main_path(self, descriptor: CopyDescriptor) -> MainPath:
        tensors = load_tensors(storage.fetch_directory(self.main_path) / WEIGHTS_FILE)
        with torch.device("meta"):
            main = MainPath(MainWidths.beside(descriptor.width), len(tensors["head.conv.bias"]))
        return _assign_weights(main, tensors)

    def load_blur_branch(self) -> BlurBranch:
        tensors = load_tensors(storage.fetch_directory(self.blur_branch) / WEIGHTS_FILE)
        return _assign_weights(BlurBranch(len(tensors["conv.bias"])), tensors)


@cached(LRUCache(maxsize=1), key=lambda directory: (str(directory), get_device()))
def load_descriptor_network(directory: UPath) -> CopyDescriptor:
    """Return the descriptor in `directory`, on the compute device. Callers share it."""
    network = DescriptorCheckpoint.from_directory(directory).network
    return network.to(get_device(), memory_format=get_memory_format())  # type: ignore[call-overload]


def _assign_weights[T: nn.Module](module: T, tensors: dict[str, torch.Tensor]) -> T:
    module.load_state_dict(tensors, assign=True)
    return module.eval().requires_grad_(False)
