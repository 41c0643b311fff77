"""Discrete cosine transforms of square images, in a luma and chroma color space."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.fft import dct
from torch import Tensor

from securet2i_core.ops.augmentation import apply_separable_filter, get_blur_matrix
from securet2i_core.utils.device import cache_per_device


@cache_per_device
def get_chroma_mask() -> Tensor:
    """Return a (3, 1, 1) mask that is 1 in the two chroma channels of a spectrum."""
    return torch.tensor([0.0, 1, 1]).view(3, 1, 1)


def to_spectrum(x: Tensor) -> Tensor:
    """Map RGB `x` (B, 3, R, R) to luma and chroma DCT coefficients. The map is orthonormal."""
    return apply_separable_filter(
        (_get_color_matrix() @ x.flatten(2)).view_as(x), _get_dct_matrix(x.shape[-1])
    )


def from_spectrum(spectrum: Tensor) -> Tensor:
    """Invert `to_spectrum`."""
    x = apply_separable_filter(spectrum, _get_dct_matrix(spectrum.shape[-1]).T)
    return (_get_color_matrix().T @ x.flatten(2)).view_as(x)


@cache_per_device
def get_blur_gain(size: int, resolution: int) -> Tensor:
    """Return the gain (size, size) at each frequency of resizing to `resolution` and back."""
    basis = _get_dct_matrix(size)
    gain = (basis @ get_blur_matrix(size, resolution) @ basis.T).diag().clamp(min=0)
    return gain.outer(gain)


@dataclass(frozen=True)
class FrequencyResponse:
    """A linear model of a network, with one value for each channel and frequency, (3, R, R)."""

    gain: Tensor
    explained_variance: Tensor
    residual_variance: Tensor

    @classmethod
    def fit(cls, inputs: Tensor, outputs: Tensor) -> FrequencyResponse:
        """Fit the response to pairs of `inputs` and `outputs` (N, 3, R, R), by least squares."""
        x, y = to_spectrum(inputs), to_spectrum(outputs)
        gain = _compute_radial_mean(x * y) / (_compute_radial_mean(x * x) + 1e-6)
        return cls(
            gain, _compute_radial_mean((gain * x) ** 2), _compute_radial_mean((y - gain * x) ** 2)
        )


@cache_per_device
def _get_color_matrix() -> Tensor:
    return F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))


@cache_per_device
def _get_dct_matrix(size: int) -> Tensor:
    return torch.tensor(dct(torch.eye(size).numpy(), axis=0, norm="ortho"))


def _compute_radial_mean(spectra: Tensor) -> Tensor:
    """Average over the batch and over orientations, so that a few images give a stable fit."""
    frequencies = torch.arange(float(spectra.shape[-1]))
    rings = F.one_hot(frequencies.hypot(frequencies[:, None]).round().long().flatten()).float()
    means = spectra.mean(0).flatten(1) @ rings / rings.sum(0).clamp(min=1)
    return (means @ rings.T).view_as(spectra[0])
