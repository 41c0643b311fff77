"""Running a protected encoder beside the stock one, and judging what it does to an image."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from cachetools import LRUCache, cached
from diffusers import AutoencoderKL
from PIL import Image
from torch import Tensor, nn

from securet2i_core.config.schema import BlurTargetConfig
from securet2i_core.data.photos import resize_to_resolution, to_batch
from securet2i_core.descriptor.network import normalize_descriptors
from securet2i_core.gating.vae.artifacts import GateArtifacts
from securet2i_core.networks.vae_backbone import StoredVae, prepare_for_inference
from securet2i_core.networks.vae_precision import EMULATED_DTYPES, VARIANTS
from securet2i_core.networks.vae_topology import (
    LastLevel,
    decode_latents,
    encode_moments,
    get_mean,
    has_same_trunk,
    run_trunk,
)
from securet2i_core.ops.blur import make_blur_target
from securet2i_core.ops.image_metrics import LatentMetrics, compute_latent_metrics
from securet2i_core.ops.pixels import to_float, to_pixels
from securet2i_core.utils.device import get_device


@dataclass(frozen=True)
class Measurement:
    """What the protected encoder did to one image."""

    metrics: LatentMetrics
    descriptor: Tensor | None
    """The (128,) descriptor that its gate computed, if it has one."""
    images: Tensor | None
    """If decoded: the input, the stock reconstruction and the protected one, (3, 3, H, W) uint8."""


@dataclass(frozen=True)
class EncoderPairRef:
    """Names a stock and a protected VAE, so that any worker can load them."""

    stock: StoredVae
    protected: StoredVae
    resolution: int
    blur: BlurTargetConfig
    artifacts: GateArtifacts | None
    variant: str | None = None
    """A key of `VARIANTS`, to apply to the protected VAE."""

    @torch.no_grad()
    def measure(self, image: Image.Image, decode: bool = False) -> Measurement:
        """Encode `image` at `resolution` with both VAEs, and with `decode`, decode both latents."""
        pair, pixels = _load_pair(self), to_batch(resize_to_resolution(image, self.resolution))
        images = to_float(pixels).to(get_device())
        *moments, descriptor = pair.encode(images, self.blur)
        stock, blur, protected = map(get_mean, moments)
        decoded = None
        if decode:
            pairs = ((pair.stock, stock), (pair.protected, protected))
            decoded = torch.cat([pixels, *(to_pixels(decode_latents(*each)) for each in pairs)])
        return Measurement(compute_latent_metrics(stock, blur, protected), descriptor, decoded)

    @torch.no_grad()
    def reconstruct(self, image: Image.Image) -> Tensor:
        """Return the input and the protected VAE's reconstruction, as (2, 3, H, W) uint8."""
        vae = _load_pair(self).protected
        pixels = to_batch(resize_to_resolution(image, self.resolution))
        latents = get_mean(encode_moments(vae, to_float(pixels).to(get_device())))
        return torch.cat([pixels, to_pixels(decode_latents(vae, latents))])


@dataclass
class _EncoderPair:
    stock: AutoencoderKL
    protected: AutoencoderKL

    def encode(
        self, images: Tensor, blur: BlurTargetConfig
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the stock moments of the images and of their blur, the protected moments, and
        the gate's descriptor."""
        stock, blurred = (
            encode_moments(self.stock, x) for x in (images, make_blur_target(images, blur))
        )
        return stock, blurred, encode_moments(self.protected, images), None


@dataclass
class _GatedEncoderPair(_EncoderPair):
    """Runs the trunk, four fifths of an encoder, once. The blur's latent is the blur branch's."""

    blur_path: nn.Module
    feature_channels: Tensor
    shares_trunk: bool = field(init=False)

    def __post_init__(self) -> None:
        self.shares_trunk = has_same_trunk(self.stock, self.protected)

    def encode(
        self, images: Tensor, blur: BlurTargetConfig
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        level, inputs = LastLevel(self.protected), []
        with ExitStack() as hooks:
            for layer in (level.downsampler, level.resnets[3]):
                hook = layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
                hooks.enter_context(hook)
            protected = encode_moments(self.protected, images)
        is_one_tile = len(inputs) == 2
        features = inputs[0] if self.shares_trunk and is_one_tile else run_trunk(self.stock, images)
        pooled = inputs[1].mean((2, 3)).cpu()[:, self.feature_channels]
        descriptor = normalize_descriptors(pooled[0])
        return LastLevel(self.stock)(features), self.blur_path(features), protected, descriptor


@cached(
    LRUCache(maxsize=1),
    key=lambda ref: (ref.stock.content_key, ref.protected.content_key, ref.variant, get_device()),
)
def _load_pair(ref: EncoderPairRef) -> _EncoderPair:
    stock = prepare_for_inference(ref.stock.load())
    protected = prepare_for_inference(
        ref.protected.load(), runs_hooks=ref.variant in EMULATED_DTYPES
    )
    decoder_weights = (vae.decoder.parameters() for vae in (stock, protected))
    if all(map(torch.equal, *decoder_weights, strict=True)):
        protected.decoder = stock.decoder  # Saves its memory.
    pair = _EncoderPair(stock, protected)
    if ref.artifacts:
        main = ref.artifacts.load_main_path(ref.artifacts.load_descriptor().network)
        layers = (main.readout, ref.artifacts.load_blur_branch(), LastLevel(stock).quant_conv)
        blur_path = nn.Sequential(*layers).to(get_device())
        pair = _GatedEncoderPair(stock, protected, blur_path, main.widths.get_feature_channels())
    if ref.variant:
        VARIANTS[ref.variant](protected)
    return pair
