"""Features for FID, KID and IS, extracted in one pass."""

from functools import lru_cache, partial

import timm
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_fidelity import FeatureExtractorBase, FeatureExtractorInceptionV3

from securet2i_core.training.executor import Executor
from securet2i_core.utils.device import get_device
from securet2i_core.utils.errors import UserError

PUBLISHED = "inception-v3-compat"
LAYERS = ["2048", "logits_unbiased"]
"""torch-fidelity's names for the pooled features and the class logits."""
BATCH_SIZE = 32


class TimmExtractor(FeatureExtractorBase):
    """Any timm classifier, in the form that torch-fidelity takes."""

    def __init__(self, name: str, features_list: list[str], **_: object) -> None:
        super().__init__(name, features_list)
        self.model = timm.create_model(name.removeprefix("timm/"), pretrained=True)
        self.settings = timm.data.resolve_model_data_config(self.model)
        self.eval().requires_grad_(False)

    @staticmethod
    def get_provided_features_list() -> tuple[str, ...]:
        return tuple(LAYERS)

    @staticmethod
    def get_default_feature_layer_for_metric(metric: str) -> str:
        return LAYERS[metric == "isc"]

    @staticmethod
    def can_be_compiled() -> bool:
        return False

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        x = F.interpolate(pixels / 255, self.settings["input_size"][1:], mode="bilinear")
        mean, std = (x.new_tensor(self.settings[key]).view(3, 1, 1) for key in ("mean", "std"))
        x = ((x - mean) / std).contiguous(memory_format=torch.channels_last)
        pooled = self.model.forward_head(self.model.forward_features(x), pre_logits=True)
        outputs = dict(zip(LAYERS, (pooled, self.model.get_classifier()(pooled)), strict=True))
        return tuple(outputs[name] for name in self.features_list)


def extract_features(executor: Executor, extractor: str, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns pooled features and class logits for uint8 images, (count, 3, height, width).

    Both are computed in fp32, so that the batch size cannot change a score."""
    # A view would be pickled with the storage of all the images.
    batches = [batch.clone() for batch in pixels.split(BATCH_SIZE)]
    results = executor.map_items("Features", partial(_extract_batch, extractor), batches)
    pooled, logits = zip(*results, strict=True)
    return torch.cat(pooled), torch.cat(logits)


def _extract_batch(extractor: str, pixels: Tensor) -> tuple[Tensor, Tensor]:
    pooled, logits = _load_extractor(extractor, get_device())(pixels.to(get_device()))
    return pooled.cpu(), logits.cpu()


@lru_cache(maxsize=1)
def _load_extractor(name: str, device: torch.device) -> FeatureExtractorBase:
    if name != PUBLISHED and not name.startswith("timm/"):
        raise UserError(f"metrics.extractor: {name} is neither {PUBLISHED} nor timm/NAME")
    try:
        extractor = (FeatureExtractorInceptionV3 if name == PUBLISHED else TimmExtractor)(
            name, LAYERS
        )
    except Exception as error:  # Each source of weights fails in its own way.
        raise UserError(f"metrics.extractor: cannot load {name}: {error}") from None
    return extractor.to(device, memory_format=torch.channels_last)
