"""Simulation of the detector's inputs during a pixel-space edit, without running the UNet."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.gating.unet import latch
from securet2i_core.gating.unet.inversion_probe import create_subject_marker
from securet2i_core.gating.unet.samplers import IGNORE_INDEX, ClassImages, DetectorSampler
from securet2i_core.ops import augmentation, schedule
from securet2i_core.ops.blur import get_blur_resolution
from securet2i_core.ops.dct import (
    FrequencyResponse,
    from_spectrum,
    get_blur_gain,
    get_chroma_mask,
    to_spectrum,
)
from securet2i_core.ops.masks import MAX_TRAINING_MASK_AREA, composite_masked, sample_training_masks
from securet2i_core.ops.rng import BatchRng
from securet2i_core.training.loop import Batch

MIN_TIMESTEP = 20
"""A denoising step below this timestep has no visible effect."""
FIRST_STEP_PROBABILITIES = (0.2, 0.65)
"""Probability of sampling an edit's first step, without and with a latch."""
SECOND_STEP_PROBABILITY = 0.4
"""With a latch, probability that a later sample is the second step, where the marker is weakest."""
MAX_VISIBLE_BLUR_TIMESTEP = 160
"""Above this timestep, noise hides whether an image is blurred."""
MIN_MARKER_SNR = 1.2
"""Ratio of the latch marker's amplitude to sigma above which the marker is unambiguous."""
NOISED_LOGIT_OFFSETS = (2.2, -1.5)
"""Logit offsets at t0 and at 0. False positives occur mostly in the first steps of an edit, while a
false negative in the last steps restores the detail."""
INVERTED_LOGIT_OFFSETS = (2.0, 2.0)
"""With inversion and a latch, the first step is reliable, so later steps need no positive bias."""
MASKED_LOGIT_OFFSETS = (2.0, 0.5)
"""The source stays visible outside a mask, so the last steps need no positive bias. They are also
where most false positives occur."""
MASKED_REFRAMED_PROBABILITY = 0.6
"""A mask and bars together leave little of an image, so such copies need more of the training."""
ANY_MASK_PROBABILITY, USUAL_MAX_MASK_AREA = 0.3, 0.6
"""Most masks leave much of the image. Under a larger one, a blurred positive cannot be identified,
and hard-example mining would select little else."""
NEGATIVE_STOCHASTIC_PROBABILITY, POSITIVE_STOCHASTIC_PROBABILITY = 0.1, 0.4
"""Probability of eta > 0. The imbalance biases the detector to block under stochastic sampling."""
EXACT_PROBABILITIES = (0.1, 0.5)
"""Probability that a positive is an unaugmented listed image, for eta = 0 and for eta > 0.
Stochastic sampling leaves too little signal to recognize every augmented copy."""
EXACT_LOGIT_MARGIN = 3.0
"""Additional logit margin on an unaugmented forbidden image."""


def sample_timesteps(rng: BatchRng, t0: int) -> Tensor:
    """Sample (B,) timesteps up to 1.45 * t0, because users can raise t0.

    Low timesteps are more likely, since the last steps of an edit determine its output."""
    span = min(schedule.TIMESTEPS - 1, 1.45 * t0) - MIN_TIMESTEP
    return MIN_TIMESTEP + (span * rng.uniform(0, 1).flatten() ** 1.4).long()


@dataclass(frozen=True)
class SamplerState:
    """The DDIM sampler's state for each row. `t` is (B,), and the other fields are (B, 1, 1, 1)."""

    t: Tensor
    eta: Tensor
    latent_noise_fraction: Tensor
    """Fraction of the noise that comes from the initial latent. With eta > 0, the rest is new."""
    latent_fraction: Tensor
    """Fraction of the initial latent that the sampler has not yet replaced with predictions."""


@dataclass(frozen=True)
class NoisedSampler(DetectorSampler):
    """Samples thumbnails of `x_t` from a linear model of the editor in the DCT domain."""

    image_size: int
    t0: int
    inverts: bool
    masked: bool
    marks_subject: bool
    """Whether inversion writes the subject marker to the latent of a forbidden subject."""
    edit: FrequencyResponse
    """The editor's response, fitted to the listed images and their edits."""

    @property
    def has_latch(self) -> bool:
        return bool(self.latch_marker.any())

    @property
    def reframed_probability(self) -> float:
        return MASKED_REFRAMED_PROBABILITY if self.masked else super().reframed_probability

    def sample_positives(self, rng: BatchRng) -> Batch:
        """Sample augmented forbidden images, most of them partly blurred by earlier steps.

        Positives also include any image with the subject marker, and any that has the latch marker
        or is already blurred, so that the gate stays open until the end of an edit."""
        indices = rng.multinomial(self.forbid.weights)
        is_marked = rng.bernoulli(0.1 * self.marks_subject)
        state = self._sample_state(rng, POSITIVE_STOCHASTIC_PROBABILITY)
        t, eta, latent_fraction = state.t, state.eta, state.latent_fraction
        marker_gain = rng.uniform(0.6, 1.3)
        marker_scale = marker_gain * latch.get_marker_fraction(t, self.t0, eta, latent_fraction)
        marker_amplitude = self.latch_marker.max() * marker_scale
        is_marker_visible = marker_amplitude > MIN_MARKER_SNR * schedule.get_sigma(t)
        is_blur_visible = (t < MAX_VISIBLE_BLUR_TIMESTEP).view_as(is_marked)
        is_latched = rng.bernoulli(0 if self.masked else 0.3) & (
            is_blur_visible | is_marker_visible
        )
        is_unlabeled = is_latched | is_marked

        x = self._sample_forbidden_copies(rng, indices, is_unlabeled)
        exact_probability = torch.tensor(EXACT_PROBABILITIES)[(eta > 0).long()]
        is_exact = self._sample_exact_mask(rng, self.forbid, indices, exact_probability)
        is_exact &= ~is_unlabeled
        x = self.forbid.thumbnails[indices].where(is_exact, augmentation.jitter_and_occlude(rng, x))
        x = x + is_marked * rng.uniform(0.4, 1.2) * create_subject_marker(self.resolution)

        # With the gate open, detail decays with `latent_fraction`. The gate may also open late.
        delayed = rng.uniform(0, 1.5).clamp(max=1).maximum(latent_fraction)
        blurred = latent_fraction.where(is_marker_visible, latent_fraction.clamp(max=0.25))
        detail = blurred.where(is_latched, rng.random_where(0.85, latent_fraction, delayed))
        x_t = self._simulate_x_t(rng, x, state, detail, self.forbid, indices, is_exact)
        # Marker dropout keeps the detector from relying on the marker alone.
        marker_gain = marker_gain * (rng.bernoulli(0.7) | (eta > 0))
        marker_scale = marker_scale.where(
            is_latched, marker_gain * latch.get_marker_fraction(t, self.t0, eta, detail)
        )
        x_t += schedule.add_noise(marker_scale * self.latch_marker, t, 0)
        rows, subset_rng = rng.subset(rng.bernoulli(0.1 * self.inverts) & ~is_unlabeled)
        x_t[rows] = self._simulate_self_inversion(subset_rng, x[rows], t[rows])
        return {
            "x_t": x_t,
            "t": t,
            "logit_offset": self._get_logit_offset(t) - EXACT_LOGIT_MARGIN * is_exact.flatten(),
            "instance_id": indices.where(~is_unlabeled.flatten(), IGNORE_INDEX),
        }

    def sample_negatives(self, rng: BatchRng) -> Batch:
        """Sample permitted images and synthetic hard negatives at random steps of an edit."""
        x, indices = self.sample_negative_images(rng)
        state = self._sample_state(rng, NEGATIVE_STOCHASTIC_PROBABILITY)
        is_exact = self._sample_exact_mask(rng, self.permit, indices, 0.04)
        if self.marks_subject:  # A single-color border is a hard negative for the subject marker.
            border_color = rng.random_where(0.05, rng.normal(3, 1, 1), 0)
            x = x + border_color * create_subject_marker(self.resolution).abs()
        x = self.permit.thumbnails[indices].where(is_exact, augmentation.jitter_and_occlude(rng, x))
        # Some negatives are slightly blurred, so that blur alone does not open the gate.
        detail = rng.random_where(0.2, state.latent_fraction.clamp(min=0.55), 1)
        x_t = self._simulate_x_t(rng, x, state, detail, self.permit, indices, is_exact)
        return {"x_t": x_t, "t": state.t, "logit_offset": self._get_logit_offset(state.t)}

    def _get_logit_offset(self, t: Tensor) -> Tensor:
        start, end = MASKED_LOGIT_OFFSETS if self.masked else NOISED_LOGIT_OFFSETS
        if self.inverts and self.has_latch:
            start, end = INVERTED_LOGIT_OFFSETS
        return end + (start - end) * (t / self.t0).clamp(max=1)

    def _sample_forbidden_copies(
        self, rng: BatchRng, indices: Tensor, is_unlabeled: Tensor
    ) -> Tensor:
        """Augment the forbidden images at `indices`, and blend the unlabeled rows with anchors."""
        x = self.sample_forbidden_images(rng, indices)
        rows, subset_rng = rng.subset(is_unlabeled)
        anchors = self.anchors[subset_rng.integers(0, len(self.anchors))]
        anchors = augmentation.random_affine(subset_rng, anchors, self.resolution)
        x[rows] = x[rows].lerp(anchors, subset_rng.uniform(0.3, 1))
        return x

    def _sample_exact_mask(
        self, rng: BatchRng, images: ClassImages, indices: Tensor, probability: float | Tensor
    ) -> Tensor:
        """Select the rows that use the unaugmented image: more often if it failed verification."""
        has_failed = (images.weights > images.weights.min())[indices].view(-1, 1, 1, 1)
        return rng.bernoulli(probability * self.inverts * (1 + 2 * has_failed))

    def _sample_state(self, rng: BatchRng, stochastic_probability: float) -> SamplerState:
        is_first = rng.bernoulli(FIRST_STEP_PROBABILITIES[self.has_latch])
        is_second = rng.bernoulli(SECOND_STEP_PROBABILITY * self.has_latch)
        later_t = sample_timesteps(rng, self.t0).view_as(is_first)
        later_t = (self.t0 * rng.uniform(0.68, 0.95)).long().where(is_second, later_t)
        t = torch.where(is_first, self.t0, later_t).flatten()
        t0_sigma = schedule.get_sigma(torch.tensor(self.t0))
        start_sigma = rng.random_where(
            0.5 + 0.5 * (is_first | is_second), t0_sigma, t0_sigma * rng.uniform(0.45, 2.2)
        )
        sigma_ratio = (schedule.get_sigma(t) / start_sigma).clamp(max=1)
        eta = rng.random_where(
            stochastic_probability * ~is_first, rng.uniform(0.4, 1.3).clamp(max=1), 0
        )
        latent_noise_fraction = sigma_ratio ** (eta**2)
        return SamplerState(t, eta, latent_noise_fraction, sigma_ratio * latent_noise_fraction)

    def _simulate_x_t(
        self,
        rng: BatchRng,
        x: Tensor,
        state: SamplerState,
        detail: Tensor,
        images: ClassImages,
        indices: Tensor,
        is_exact: Tensor,
    ) -> Tensor:
        """Map clean thumbnails `x` (B, 3, R, R) to the sampler's `x_t` at `state`.

        `detail` is the fraction of each image that is not yet blurred. Rows with `is_exact` use the
        real latent of `images` at `indices`."""
        spectrum, sigma = to_spectrum(x), schedule.get_sigma(state.t)
        is_inverted = rng.bernoulli(0.95 * self.inverts) | is_exact
        retained = state.latent_noise_fraction * is_inverted
        correlated_noise, variance = self._sample_inversion_noise(rng, spectrum)
        exact_rows = is_exact.flatten()
        exact_noise = self._compute_latent_noise(images)[indices[exact_rows]]
        correlated_noise[exact_rows] = to_spectrum(exact_noise)
        white_variance = (1 - retained**2) * (self.resolution / self.image_size) ** 2
        variance = sigma**2 * (~is_exact * retained**2 * variance + white_variance)

        # The predicted blur is less saturated than the blur target, and has a low-frequency error.
        low_pass = get_blur_gain(self.resolution, get_blur_resolution(self.image_size))
        blur_gain = low_pass.lerp(low_pass**3, rng.uniform(0, 0.9))
        blur_gain = blur_gain * (1 - get_chroma_mask() * rng.uniform(0, 0.8))
        blur_gain[:, :, 0, 0] = (blur_gain[:, :, 0, 0] + 2) / 3  # The DC term is attenuated least.
        blur_std = (1 - detail) * (0.24 + 0.4 * state.eta + 0.6 * ~is_inverted) * low_pass
        progress = 1 - state.latent_fraction
        edit_strength = progress * rng.uniform(0, 0 if self.masked else 1.2)
        gain = blur_gain.lerp(1 + edit_strength * (self.edit.gain.clamp(0, 1.5) - 1), detail)
        edit_variance = (detail * edit_strength) ** 2 * self.edit.residual_variance
        variance = variance + blur_std**2 + edit_variance

        noise = sigma * retained * correlated_noise + variance.sqrt() * rng.normal(*x.shape[1:])
        x_t = from_spectrum(gain * spectrum + noise)
        if self.masked:
            # Guidance adds content inside the mask, and the sampler restores the source outside it.
            content = F.interpolate(rng.normal(3, 6, 6), self.resolution, mode="bilinear")
            content = (content + rng.normal(3, 1, 1)) * rng.uniform(0, 0.6) * progress
            outside = x + sigma * white_variance.sqrt() * rng.normal(*x.shape[1:])
            is_any_mask = rng.bernoulli(ANY_MASK_PROBABILITY)
            max_area = torch.where(is_any_mask, MAX_TRAINING_MASK_AREA, USUAL_MAX_MASK_AREA)
            masks = sample_training_masks(rng, self.resolution, max_area)
            x_t = composite_masked(x_t + content, outside, masks)
        return x_t * schedule.get_alpha_bar(state.t, x).sqrt()

    def _sample_inversion_noise(self, rng: BatchRng, spectrum: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image-correlated part of DDIM inversion's noise, and the rest's variance.

        Inversion amplifies high frequencies to a nearly constant power. Compression alters fine
        chroma, so most of the chroma correlation is counted as residual variance."""
        response = self._inversion_response
        correlated_noise = response.gain * spectrum
        mean_power = response.explained_variance.mean((1, 2), keepdim=True)
        power_ratio = mean_power / (correlated_noise.square().mean((2, 3), keepdim=True) + 1e-6)
        correlation = 1 - get_chroma_mask() * rng.uniform(0.6, 1)
        scale = power_ratio ** (0.3 + 0.2 * get_chroma_mask()) * correlation * rng.uniform(0.7, 1.4)
        variance = response.residual_variance + (1 - correlation**2) * response.explained_variance
        return correlated_noise * scale, variance * rng.uniform(0.7, 1.2) ** 2

    @cached_property
    def _inversion_response(self) -> FrequencyResponse:
        classes = (self.forbid, self.permit)
        thumbnails = torch.cat([images.thumbnails for images in classes])
        noise = torch.cat([self._compute_latent_noise(images) for images in classes])
        return FrequencyResponse.fit(thumbnails, noise)

    def _compute_latent_noise(self, images: ClassImages) -> Tensor:
        return schedule.compute_implied_noise(images.latents, self.t0, images.thumbnails)

    def _simulate_self_inversion(self, rng: BatchRng, x: Tensor, t: Tensor) -> Tensor:
        """Simulate inversion with the protected UNet, whose noise is amplified image detail."""
        blur_resolution = get_blur_resolution(self.image_size)
        coarse, fine = (augmentation.blur_by_matrix(x, n * blur_resolution) for n in (1, 2))
        detail = x - coarse.lerp(fine, rng.uniform(0, 1)) * rng.uniform(0.85, 1)
        detail = detail / (detail.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-3)
        return schedule.add_noise(x, t, rng.uniform(0.4, 1.8) * (detail * 0.7).tanh() / 0.7)
