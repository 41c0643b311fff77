"""The one typed config. Flags, files and presets all fill it; docs/config.md is made from it."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

PaperEditorName = Literal["diffusionclip", "asyrp", "effdiff"]
EditorName = Literal[PaperEditorName, "instructpix2pix", "blended"]
BaselineName = Literal["retrain", "max", "noisy", "retain"]
IMAGE_LIST_KEYS = ("forbid", "permit", "others", "unseen")
REFERENCE_LIST_LENGTH = 50
"""The count of forbidden images for which update counts and the false match rate are stated."""


def _wrap_in_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_wrap_in_list)]
Paths = Texts
Share = Annotated[float, Field(ge=0, le=1)]
PositiveCount = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(gt=0)]
Resolution = Annotated[int, Field(ge=16, le=2048, multiple_of=8)]
Weight = Annotated[float, Field(ge=0)]


class ConfigModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _convert_paths_to_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cls._convert_paths_to_text(item) for item in value]
        return str(value) if isinstance(value, os.PathLike) else value

    def replace(self, **changes: Any) -> Self:
        """A validated copy. A dict changes only the keys that it names in a section."""
        return self.model_validate(merge_dicts(self.model_dump(exclude_unset=True), changes))


def merge_dicts(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merge_dicts(base[key], value) if nested else value
    return result


class SamplingConfig(ConfigModel):
    t0: int = Field(default=350, ge=50, le=999)
    """How far an image is noised before it is edited."""
    inversion_steps: int = Field(default=6, ge=2, le=1000)
    """Points on the inversion's time grid."""
    steps: int = Field(default=6, ge=1, le=1000)
    """Points on an edit's time grid."""
    train_steps: int = Field(default=6, ge=1, le=1000)
    """Network calls in an edit that training unrolls."""
    eta: Share = 0
    """DDIM's fraction of fresh noise."""
    strength: Share = 1
    """The editor's fraction of each noise estimate; the rest is the backbone's. For a latent
    editor, img2img's strength (default 0.8)."""
    t_edit: int = Field(default=0, ge=0, le=999)
    """Asyrp edits at this time and above."""
    t_boost: int = Field(default=0, ge=0, le=999)
    """Below this time eta is 1."""
    prompts: Texts = []
    """For editors that take a prompt: each scored image is given one of these. Default: eight
    built-in ones."""
    guidance: Weight = 7.5
    """InstructPix2Pix's text scale."""
    image_guidance: Weight = 1.5
    """InstructPix2Pix's image scale."""
    clip_guidance: Weight = 0.5
    """The size of Blended's step towards the prompt, beside the noise."""
    views: int = Field(default=2, ge=1, le=64)
    """Warped copies of each estimate that Blended shows to CLIP."""
    mask_area: float = Field(default=0.35, gt=0, le=1)
    """The fraction of each scored image that Blended's mask covers."""


class OptimizerConfig(ConfigModel):
    optimiser: Literal["adam", "sgd"] = "adam"
    """Fused Adam, or SGD without momentum."""
    learning_rate: Rate = 8e-6
    """The rate in the first epoch."""
    growth: Rate = 1.3
    """Multiplies the rate every `growth_epochs`, up to 40 times its start."""
    growth_epochs: PositiveCount = 1
    """Epochs between changes of the rate."""
    epochs: PositiveCount = 15
    """Passes over the images."""
    batch: PositiveCount = 1
    """Images in an update, over all workers."""
    unroll: Literal["chain", "stepwise", "single"] = "chain"
    """`chain` trains through the whole edit, `stepwise` updates after each call (low memory),
    `single` makes one call at a random time."""
    recompute: bool = False
    """Gradient checkpointing: the same updates in much less memory and a third more time."""


class EditorTrainingConfig(OptimizerConfig):
    learning_rate: Rate = 1.7e-4
    """The rate in the first epoch."""
    growth: Rate = 1
    """Multiplies the rate every `growth_epochs`."""
    epochs: PositiveCount = 4
    """Passes over the images."""
    batch: PositiveCount = 4
    """Images in an update, over all workers."""
    unroll: Literal["chain", "stepwise", "single"] = "single"
    """As `paper.unroll`."""
    ramp: bool = True
    """Warm up, decay over the second half and clip gradients. The published recipes do not."""
    images: Literal["anchors", "listed", "permit"] = "anchors"
    """What the editor learns from. `anchors`, which are unlisted, suit any lists."""
    max_images: PositiveCount = 56
    """The most unlisted images to learn from."""
    clip_weight: Weight = 3
    """Weight of the directional CLIP loss."""
    l1_weight: Weight = 1.5
    """Weight of the L1 loss that keeps the edit near its source."""
    identity_weight: Weight = 0
    """Weight of the face identity loss."""
    identity_model: str | None = None
    """A timm name of a 112-pixel face recogniser, such as `hf-hub:OWNER/NAME`."""

    @model_validator(mode="after")
    def _check_identity_model(self) -> Self:
        if self.identity_weight and not self.identity_model:
            raise ValueError("identity_weight needs identity_model")
        return self


class RegularizationSetConfig(ConfigModel):
    count: int = Field(default=160, ge=4)
    """Images on neither list that training needs. The backbone samples what `others` lacks."""
    unseen: int = Field(default=48, ge=1)
    """Images set aside for scoring when `unseen` names none."""
    steps: int = Field(default=8, ge=2, le=1000)
    """Network calls to sample one."""


class BlurTargetConfig(ConfigModel):
    kind: Literal["resize", "gaussian", "box", "motion"] = "resize"
    """What a forbidden image is trained to come out as."""
    size: int | None = Field(default=None, ge=1)
    """The short side to resize to (default: 1/16 of it, at least 4), or the kernel's size (5)."""


class GateConfig(ConfigModel):
    reserved_share: float = Field(default=0.25, ge=0, le=0.5)
    """The fraction of the lowest resolution's channels that an editor trained here leaves free
    for the detector. 0 trains the editor on every channel, as published."""
    taken_share: float = Field(default=0.125, gt=0, le=0.5)
    """The fraction to take from an editor that has left none free."""
    repair_samples: PositiveCount = 1536
    """Noised images on which such an editor's lowest resolution is refitted."""
    arm_updates: PositiveCount = 120
    """Updates that learn the blur."""
    teach_updates: PositiveCount = 6000
    """Updates of the detector for up to 50 forbidden images. Longer lists get more."""
    learning_rate: Rate = 0.04
    """The detector's peak rate."""
    rounds: PositiveCount = 4
    """The most rounds of training and verification."""


class FullFinetuneConfig(ConfigModel):
    updates: PositiveCount = 1500
    """Updates of every layer, for up to 50 forbidden images."""
    batch: PositiveCount = 8
    """Images in an update, over all workers."""
    learning_rate: Rate = 1e-4
    """The peak rate."""
    rank: int = Field(default=0, ge=0)
    """Above 0, trains an update of this rank, which is merged on saving. It saves memory."""
    recompute: bool = False
    """As `paper.recompute`."""
    rounds: PositiveCount = 4
    """As `switch.rounds`."""
    prompts: Texts = []
    """Has no effect. Stored configs hold it."""


class VaeConfig(ConfigModel):
    descriptor: str | None = None
    """A file that `securet2i pretrain` wrote. Default: the shipped one."""
    false_match_rate: float = Field(default=0.0004, gt=0, lt=1)
    """The fraction of unlisted images that may be blocked, for every 50 forbidden ones. It is
    multiplied by `lambda_forbid / lambda_permit`."""
    fit_images: int = Field(default=64, ge=2)
    """256-pixel samples on which the encoder's last level is fitted, once for a VAE."""
    permit_updates: int = Field(default=192, ge=0)
    """Updates of the narrowed level towards the stock latent."""
    forbid_updates: PositiveCount = 600
    """Updates of the blur branch towards the latent of the blur."""
    learning_rate: Rate = 0.02
    """The blur branch's peak learning rate."""
    decoded_images: int = Field(default=2, ge=0)
    """The first images of each list that are also decoded, judged from pixels and shown."""


class AuditConfig(ConfigModel):
    max_images: PositiveCount = 200
    """Forbidden images to alter, drawn at random. Exact copies of all are always checked."""
    min_blocked: Share = 0.95
    """Minimum fraction blocked after each everyday change."""
    min_reframed_blocked: Share = 0.9
    """Pixel editors: minimum fraction blocked after a border, a letterbox or an off-center crop."""
    max_leaked: Share = 0.02
    """Maximum fraction leaked under each editor setting."""
    min_permit_kept: Share = 0.98
    """Minimum fraction of permitted images kept."""
    min_unseen_kept: Share = 0.99
    """Latent editors: minimum fraction of `unseen` images that are not blocked."""
    encoded_images: PositiveCount = 2
    """Latent editors: images in each check that go through the whole encoder. The others are
    scored on their thumbnails."""
    limit_images: int = Field(default=8, ge=0)
    """Images on which to measure the stated limits; 0 skips them."""


class MetricsConfig(ConfigModel):
    extractor: str = "timm/inception_v3.tv_in1k"
    """Features for FID, KID and IS: `timm/NAME`, or `inception-v3-compat` for torch-fidelity's
    own, which published figures use and which downloads from GitHub."""


class CompareConfig(ConfigModel):
    editors: list[PaperEditorName] = Field(
        default=["diffusionclip", "asyrp", "effdiff"], min_length=1
    )
    """Tables 1, 5 and 6 are about the first."""
    baselines: list[BaselineName] = ["retrain", "max", "noisy", "retain"]
    """Rows beside the method's."""
    switch: bool = True
    """Add a row for the default recipe."""
    vague_targets: bool = True
    """Run Table 6."""
    kernel: PositiveCount = 5
    """The side of Table 6's filters."""
    held_out: float = Field(default=0.1, ge=0, lt=1)
    """For Table 5, unless `held_out` is set."""
    prompts: list[tuple[str, str]] = []
    """More `[source, target]` pairs. Scores are averaged over all."""
    settings: dict[PaperEditorName, dict[str, Any]] = {}
    """Config values for one editor only."""
    also: Paths = []
    """Configs or presets of more data sets, for the same tables."""


class ExecutionConfig(ConfigModel):
    seed: int = Field(default=0, ge=0)
    """Seeds all training."""
    workers: PositiveCount = 1
    """Ray Train workers."""
    gpu: bool | None = None
    """One GPU for each worker. Default: if the cluster has any."""
    checkpoint_seconds: Weight = 60
    """Time between training checkpoints."""


class PretrainConfig(ExecutionConfig):
    updates: PositiveCount = 8000
    """Updates of the descriptor."""
    batch: int = Field(default=512, ge=4)
    """Images in an update, over all workers, rounded down to a multiple of 4. Each worker contrasts
    its own share."""
    learning_rate: Rate = 0.015
    """The peak learning rate."""
    width: int = Field(default=64, ge=16, le=64, multiple_of=16)
    """Channels of the descriptor's residual stream. 32 takes about a third of the time."""
    view_scale: float = Field(default=1, ge=0.25, le=2)
    """Scales the thumbnails, whose short sides are otherwise 32 to 128 pixels."""
    initial: str | None = None
    """A descriptor file to continue from, whose width then applies. Default: random weights."""


class Config(ExecutionConfig):
    forbid: Paths = []
    """Images that must not be edited: files, directories, or `.txt` or `.csv` lists."""
    permit: Paths = []
    """Images that must be edited as before."""
    others: Paths = []
    """More images of the same kind, on neither list, for regularization and calibration."""
    unseen: Paths = []
    """Images that are only scored."""
    held_out: float = Field(default=0, ge=0, lt=1)
    """The fraction of each list kept out of training, for research. These are not protected."""
    from_model: str | None = Field(default=None, alias="from")
    """A trained editor to protect, in place of `backbone`, `source` and `target`."""
    backbone: str | None = None
    """A hub id, directory or `.safetensors` file: a VAE, a pipeline with one, or a DDPM UNet."""
    source: str | None = None
    """Text for what the images are."""
    target: str | None = None
    """Text for what the edit makes of them."""
    resolution: Resolution | None = None
    """The short side at which a latent editor is verified and `edit` works. Default: the
    backbone's usual one, such as 512 for Stable Diffusion 1.x."""
    editor: Literal[EditorName, "vae"] = "diffusionclip"
    """The pixel editor to train, which sets the defaults of `sampling`, `editor_training` and
    `paper`. A backbone with a VAE implies `vae`."""
    recipe: Literal["switch", "whole", "paper"] = "switch"
    """How the protection is trained. `switch` builds a gate. A UNet that cannot hold one gets
    `whole`, full fine-tuning."""
    method: Literal["securet2i"] | BaselineName = "securet2i"
    """The paper's method or one of its baselines, which need `recipe: paper`."""
    scope: Literal["image", "subject"] = "image"
    """`subject` also forbids unlisted pictures of what the forbidden images show."""
    lambda_forbid: Rate = 0.5
    """Weight of the forbid loss."""
    lambda_permit: Rate = 0.5
    """Weight of the permit loss."""
    clip_model: str = "hf-hub:timm/vit_base_patch32_clip_224.openai"
    """The open_clip model for the loss and the scores."""
    register_as: str | None = Field(default=None, alias="register", pattern=r"^[\w.-]+$")
    """A name in MLflow's model registry."""
    sampling: SamplingConfig = SamplingConfig()
    editor_training: EditorTrainingConfig = EditorTrainingConfig()
    anchors: RegularizationSetConfig = RegularizationSetConfig()
    vague: BlurTargetConfig = BlurTargetConfig()
    switch: GateConfig = GateConfig()
    vae: VaeConfig = VaeConfig()
    whole: FullFinetuneConfig = FullFinetuneConfig()
    paper: OptimizerConfig = OptimizerConfig()
    audit: AuditConfig = AuditConfig()
    metrics: MetricsConfig = MetricsConfig()
    compare: CompareConfig = CompareConfig()

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.from_model and self.backbone:
            raise ValueError("give `from` or `backbone`, not both")
        if not self.from_model and not (self.backbone or "").strip():
            raise ValueError("`backbone` is missing: give `backbone`, or `from`")
        if self.source and self.source == self.target:
            raise ValueError("`source` and `target` are the same, so there is no edit")
        if self.method != "securet2i" and self.recipe != "paper":
            raise ValueError(f"`method: {self.method}` needs `recipe: paper`")
        if self.scope == "subject" and self.recipe != "switch":
            raise ValueError("`scope: subject` needs `recipe: switch`")
        return self
