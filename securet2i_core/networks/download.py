"""Resolving a hub id or a path to a local directory of pretrained weights."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from securet2i_core.networks.weights import WEIGHT_FORMATS, find_weight_format, get_weight_patterns
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

CONFIG_PATTERNS = ["model_index.json", "*config.json"]
"""Enough to identify a repository's components."""
SUPPORT_PATTERNS = ["*.json", "*.txt", "*.model"]
"""A component's shard index and tokenizer files."""


def fetch_weights(name: str, component: str | None = None) -> Path:
    """Returns the local directory that a path or a hub id names.

    From the hub it downloads the configs and one weight format for each component that
    `model_index.json` lists. With `component`, such as "unet", it downloads that one alone. A
    repository without such subdirectories is a single model."""
    if (path := storage.resolve_path(name)).is_dir():
        return storage.fetch_directory(path)
    if path.exists():
        raise UserError(f"backbone: {name} is a file; expected a directory or a hub id")
    if name.endswith((".safetensors", ".ckpt", ".pth", ".bin")) or name.startswith(("/", ".", "~")):
        raise UserError(f"backbone: {name}: no such file or directory")
    root = _download(name, CONFIG_PATTERNS)
    for prefix in _list_component_prefixes(root, component):
        if prefix:
            _download(name, [prefix + pattern for pattern in SUPPORT_PATTERNS])
        if (root / prefix / "config.json").is_file():
            _download_first_format(name, root, prefix)
    return root


def read_json(file: Path) -> dict[str, Any]:
    """Returns the JSON object in a model's config file, or raises `UserError`."""
    try:
        values = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file}: damaged: not valid JSON ({error})") from None
    if not isinstance(values, dict):
        raise UserError(f"{file}: damaged: expected a JSON object, got {values!r:.80}")
    return values


def _list_component_prefixes(root: Path, component: str | None) -> list[str]:
    index = root / "model_index.json"
    names = [component] if component else read_json(index) if index.is_file() else []
    subdirectories = {path.name for path in root.iterdir() if path.is_dir()}
    return [f"{name}/" for name in names if name in subdirectories] or [""]


def _download_first_format(name: str, root: Path, prefix: str) -> None:
    for weight_format in WEIGHT_FORMATS:
        patterns = [prefix + pattern for pattern in get_weight_patterns(*weight_format)]
        _download(name, [*patterns, f"{prefix}diffusion_pytorch_model.*index*.json"])
        if find_weight_format(root / prefix) == weight_format:
            return


class _DelayedProgressBar(tqdm):
    """Shows nothing for files that are in the cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(name, allow_patterns=patterns, tqdm_class=_DelayedProgressBar)
        )
    except Exception as error:  # The hub's client also raises its HTTP library's errors.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"backbone: {name} is not a directory, and downloading it failed: {cause}"
        ) from None
