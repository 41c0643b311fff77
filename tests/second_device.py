"""A fake GPU in CPU memory, which records the operations that would mix devices on a real one."""

import sys
import traceback
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
"""torch accepts this name, and gives ordinary tensors."""
CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "view_as",
    "expand_as",
}
HOST_ONLY = {"numpy", "__array__"}


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_device", False)


class FakeDeviceMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.errors, self.tensor_count = set(), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__":
            name = function.__self__.__name__
        if name == "device" and isinstance(args[0], Tensor) and is_on_device(args[0]):
            return DEVICE
        result = function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_device = any(map(is_on_device, tensors))
        if (targets_device := self._targets_device(name, args, kwargs)) is not None:
            if (
                tensors
                and is_on_device(tensors[0]) != targets_device
                and result.data_ptr() == tensors[0].data_ptr()
            ):
                result = result.clone()
            on_device = targets_device
        elif name in CROSS_DEVICE_FUNCTIONS:
            return result
        elif on_device and (name in HOST_ONLY or self._mixes_devices(name, args, tensors)):
            self._record_error(name)
        if on_device:
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    leaf.untyped_storage().is_on_device = True
                    self.tensor_count += 1
        return result

    def _targets_device(self, name, args, kwargs):
        """Whether a call that names a device names this one."""
        named = [kwargs.get("device"), *(args[1:2] if name in ("to", "type_as") else ())]
        for device in ["cpu"] if name == "cpu" else named if name != "_parse_to" else ():
            if isinstance(device, Tensor):
                return is_on_device(device)
            if isinstance(device, str | torch.device):
                return torch.device(device) == DEVICE
        return None

    def _mixes_devices(self, name, args, tensors):
        # A GPU takes scalars and indices from the CPU, and slices too.
        if name in ("__getitem__", "__setitem__"):
            indexed = any(
                isinstance(part, Tensor | list) for part in tree_leaves(args[1], _is_list)
            )
            if not is_on_device(args[0]):
                return indexed
            tensors = [value for value in args[2:] if indexed and isinstance(value, Tensor)]
        return any(tensor.ndim and not is_on_device(tensor) for tensor in tensors)

    def _record_error(self, name):
        frames = traceback.extract_stack(sys._getframe(2))
        if package_frames := [frame for frame in frames if "securet2i_core" in frame.filename]:
            self.errors.add(
                f"{Path(package_frames[-1].filename).name}:{package_frames[-1].lineno} {name}"
            )


def _is_list(value):
    return isinstance(value, list)
