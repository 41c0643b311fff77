"""What the commands need from an editor besides `Editor`: request handling and audit settings."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from securet2i_core.config.schema import SamplingConfig
from securet2i_core.editors.base import EditorMetadata
from securet2i_core.editors.request import EditRequest
from securet2i_core.ops.masks import sample_scoring_masks
from securet2i_core.ops.rng import create_image_generators
from securet2i_core.utils.errors import UserError

type Variants = dict[str, dict[str, Any]]
"""Overrides of `SamplingConfig`, by the name that an audit shows."""
type SettingRanges = dict[str, tuple[float, float]]
"""Inclusive bounds, by `SamplingConfig` key."""

MAX_STEPS = 1000
MAX_USUAL_STEPS = 100


class RequestHandler(Protocol):
    """Validates, samples and sizes an editor's requests."""

    takes_prompt: ClassVar[bool] = False
    takes_mask: ClassVar[bool] = False
    amplifies_rounding: ClassVar[bool] = False
    """Whether a rounding error gives another picture, so that precisions cannot be compared."""
    calls_per_step: ClassVar[int] = 1
    """The memory that a sampling step takes, in units of one forward pass."""

    @property
    def size(self) -> int:
        """The height and width of the images that the editor works on."""

    def for_inference(self) -> Self:
        """Applies optimizations in place, after which the editor cannot be trained or saved."""

    def compute_latents(self, pixels: Tensor, seed: int) -> Tensor:
        """Encodes uint8 images, (batch, 3, size, size), for `EditRequest.latents`."""

    @classmethod
    def is_stochastic(cls, sampling: SamplingConfig) -> bool:
        """Returns whether an edit depends on the seed."""
        return True

    @classmethod
    def check_arguments(cls, editor_name: str, prompt: str | None, has_mask: bool) -> None:
        """Raises `UserError` if a prompt or a mask is missing, or is given and not supported."""
        if cls.takes_prompt != bool(prompt and prompt.strip()):
            cause = "needs one" if cls.takes_prompt else "makes one fixed edit, and takes none"
            raise UserError(f"prompt: the {editor_name} editor {cause}")
        if cls.takes_mask != has_mask:
            cause = "needs one, white where it may edit" if cls.takes_mask else "takes none"
            raise UserError(f"mask: the {editor_name} editor {cause}")

    @classmethod
    def get_prompts(
        cls, metadata: EditorMetadata, pixels: Tensor, request: EditRequest
    ) -> list[str]:
        """Returns each image's target text: the request's, or else a scoring prompt."""
        pool = metadata.sampling.prompts if cls.takes_prompt else [metadata.target or ""]
        pool = [request.prompt] if request.prompt else pool
        generators = create_image_generators(pixels, request.seed, "prompt")
        return [pool[int(torch.randint(len(pool), (), generator=g))] for g in generators]

    @classmethod
    def get_masks(
        cls, metadata: EditorMetadata, pixels: Tensor, request: EditRequest
    ) -> Tensor | None:
        """Returns boolean (batch, 1, size, size): the request's mask, or else scoring masks.

        None means that the editor changes the whole image."""
        if not cls.takes_mask:
            return None
        if request.mask is not None:
            return request.mask.expand(len(pixels), -1, -1, -1)
        return sample_scoring_masks(pixels, request.seed, metadata.sampling.mask_area)

    @classmethod
    def get_cost(cls, size: int) -> int:
        """Returns the image size at which one forward pass takes the memory of a sampling step."""
        return round(size * cls.calls_per_step**0.5)


class Auditable(Protocol):
    """Defines the settings that a protected model accepts, and those that an audit tries."""

    @classmethod
    def get_setting_ranges(cls, sampling: SamplingConfig) -> SettingRanges:
        """Returns how far settings may differ from `sampling`, unless verification narrows it."""
        min_steps = min(sampling.steps, max(2, sampling.steps // 2))
        max_steps = min(MAX_STEPS, max(MAX_USUAL_STEPS, 3 * sampling.steps))
        return {"steps": (min_steps, max_steps), "eta": (0, 1)}

    @classmethod
    def explain_refusal(cls, metadata: EditorMetadata, changes: dict[str, Any]) -> str | None:
        """Returns why the protected model refuses these sampling `changes`, or None."""
        ranges = cls.get_setting_ranges(metadata.sampling) | metadata.verified_ranges
        for key, value in changes.items():
            if value == (stored := getattr(metadata.sampling, key)):
                continue
            low, high = ranges.get(key, (0, 0))
            if low == high:
                adjustable = [name for name, (low, high) in ranges.items() if low < high]
                return (
                    f"{key}={value}: this model's protection is verified only with {key}={stored}; "
                    f"the settings that may change are: {', '.join(adjustable)}"
                )
            if not low <= value <= high:
                return f"{key}={value}: this model's protection covers only {low:g} to {high:g}"
        return None

    @classmethod
    def get_setting_variants(cls, sampling: SamplingConfig) -> Variants:
        """Returns sampler settings to audit. With `get_request_variants`, they include both
        bounds of each of `get_setting_ranges`."""
        min_steps, max_steps = cls.get_setting_ranges(sampling)["steps"]
        counts = {min_steps, min(max_steps, 3 * sampling.steps), max_steps} - {sampling.steps}
        etas = {0, 0.5, 1} - {sampling.eta}
        return (
            {"another seed": {}}
            | {f"{count} steps": {"steps": count} for count in sorted(counts)}
            | {f"stochastic sampling, eta {eta}": {"eta": eta} for eta in sorted(etas)}
        )

    @classmethod
    def get_request_variants(cls, sampling: SamplingConfig) -> Variants:
        """Returns prompt, guidance and mask settings to audit."""
        return {}

    @classmethod
    def get_encoder_variants(cls) -> dict[str, Callable[[Any, Tensor], Tensor]]:
        """Returns other ways to compute latents from the editor and uint8 images, by name."""
        return {}


def widen_range(bounds: tuple[float, float], value: float) -> tuple[float, float]:
    """Returns the smallest range that contains `bounds` and `value`."""
    return min(bounds[0], value), max(bounds[1], value)
