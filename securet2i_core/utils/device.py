"""Selection of the device, the compute precision and the memory settings."""

import ctypes
import gc
import os
import platform
from collections.abc import Callable
from functools import cache, wraps

import torch
from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

_gpu_allowed = True


def allow_gpu(allowed: bool) -> None:
    """Enable or disable CUDA here. Ray leaves GPUs visible to processes that requested none."""
    global _gpu_allowed
    _gpu_allowed = allowed
    get_device.cache_clear()
    get_compute_dtype.cache_clear()


@cache
def get_device() -> torch.device:
    if _gpu_allowed and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def is_gpu_active() -> bool:
    return get_device().type == "cuda"


@cache
def get_compute_dtype() -> torch.dtype:
    """Return bf16 if the hardware supports it, else fp32, which is faster than emulated bf16."""
    if os.environ.get("SECURET2I_PRECISION") == "fp32":
        return torch.float32
    if is_gpu_active():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if has_bf16 else torch.float32


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory to the OS and allocating it again."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in ((M_MMAP_THRESHOLD, 2**25), (M_TRIM_THRESHOLD, 2**28)):
            ctypes.CDLL(None).mallopt(setting, size)


def release_memory() -> None:
    """Return cached CPU and GPU memory to the OS. Call it before the process becomes idle."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cache_per_device(create_tensor: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate `create_tensor` to cache its result for each default device."""

    @cache
    def get_cached_tensor(device: torch.device, *arguments: int) -> Tensor:
        with torch.device("cpu"):
            return create_tensor(*arguments).to(device)

    return wraps(create_tensor)(
        lambda *arguments: get_cached_tensor(torch.get_default_device(), *arguments)
    )


def get_memory_format() -> torch.memory_format:
    """Return channels-last on CPU. CUDA's GroupNorm would convert that format and back."""
    return torch.contiguous_format if is_gpu_active() else torch.channels_last


def autocast() -> torch.autocast:
    enabled = get_compute_dtype() == torch.bfloat16
    return torch.autocast(get_device().type, torch.bfloat16, enabled)


def get_inference_batch_size(image_size: int, gpu: bool) -> int:
    """Return a batch size that fits a CPU's cache, or that saturates a GPU."""
    pixel_count = 2**20 if gpu else 2**14
    return max(1, pixel_count // image_size**2)
