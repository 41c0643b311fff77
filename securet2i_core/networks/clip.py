"""CLIP embeddings that carry gradients back to the image."""

import threading
from functools import lru_cache

import torch
import torch.nn.functional as F
from cachetools import LRUCache, cached
from torch import Tensor

from securet2i_core.utils.device import get_compute_dtype, get_device
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.gc_control import pause_gc

MAX_CACHED_PROMPTS = 1024


class Clip:
    """A frozen open_clip model on the current device."""

    def __init__(self, name: str) -> None:
        with pause_gc():
            import open_clip  # Slow to import, and most processes never need it.

        self.templates = open_clip.OPENAI_IMAGENET_TEMPLATES
        self._embed_prompt = lru_cache(MAX_CACHED_PROMPTS)(lambda text: self.embed_texts([text])[0])
        try:
            model = open_clip.create_model(name, require_pretrained=True)
            self.tokenizer = open_clip.get_tokenizer(name)
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"clip_model: cannot load {name}: {error}") from None
        self.preprocess = open_clip.get_model_preprocess_cfg(model)
        self.dtype = get_compute_dtype()
        self.model = model.eval().requires_grad_(False).to(get_device(), self.dtype)

    def embed_images(self, x: Tensor) -> Tensor:
        """Returns unit vectors (batch, width) for `x`, (batch, 3, size, size) in [-1, 1]."""
        x = x.to(get_device())
        size, is_downsampling = self.preprocess["size"], x.shape[-1] > 224
        x = F.interpolate((x + 1) / 2, size, mode="bicubic", antialias=is_downsampling)
        mean, std = (x.new_tensor(self.preprocess[key]).view(3, 1, 1) for key in ("mean", "std"))
        return F.normalize(self.model.encode_image(((x - mean) / std).to(self.dtype)).float())

    @torch.no_grad()
    def embed_texts(self, texts: list[str]) -> Tensor:
        return F.normalize(self.model.encode_text(self.tokenizer(texts).to(get_device())).float())

    def embed_prompts(self, prompts: list[str]) -> Tensor:
        """Returns unit vectors (len(prompts), width), each cached and independent of the batch."""
        return torch.stack([self._embed_prompt(prompt) for prompt in prompts])

    def compute_text_direction(self, source: str, target: str) -> Tensor:
        """Returns the unit vector from `source` to `target`, averaged over prompt templates."""
        sources, targets = (
            self.embed_texts([template(text) for template in self.templates])
            for text in (source, target)
        )
        return F.normalize((targets - sources).mean(0), dim=0)


@cached(LRUCache(maxsize=1), key=lambda name: (name, get_device()), lock=threading.Lock())
def load_clip(name: str) -> Clip:
    return Clip(name)
