"""Reading, writing and hashing weights. Only tensors are read, so pickled code never runs."""

import hashlib
import logging
import pickle
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from diffusers import ModelMixin, UNet2DModel
from diffusers.utils import logging as diffusers_logging
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, float32

from securet2i_core.utils.errors import UserError

WEIGHT_FORMATS = ((None, "safetensors"), ("fp16", "safetensors"), (None, "bin"), ("fp16", "bin"))
"""The supported (variant, extension) pairs, in order of preference."""
WEIGHT_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
HASHED_PATTERNS = ("*.safetensors", "*.bin", "*config.json", "tokenizer.json", "vocab.json")


@contextmanager
def silence_logging(library_logging: ModuleType) -> Iterator[None]:
    """Turns off the messages and progress bars of diffusers or transformers within the block."""
    with ExitStack() as stack:
        stack.callback(library_logging.set_verbosity, library_logging.get_verbosity())
        if library_logging.is_progress_bar_enabled():
            stack.callback(library_logging.enable_progress_bar)
        library_logging.set_verbosity(logging.CRITICAL)
        library_logging.disable_progress_bar()
        yield


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turns a loader's errors into one `UserError` that names `path`, and silences diffusers."""
    try:
        with silence_logging(diffusers_logging):
            yield
    except (OSError, ValueError, RuntimeError, SafetensorError, pickle.PickleError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path}: missing or damaged weights: {cause:.400}") from None


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Turns the error with which safetensors reports a full disk into a `UserError`."""
    try:
        yield
    except SafetensorError as error:
        raise UserError(f"{path}: cannot be written: {error}") from None


def get_weight_patterns(variant: str | None, extension: str) -> list[str]:
    """Returns glob patterns for one of `WEIGHT_FORMATS`, in a single file or in shards."""
    suffix = f".{variant}" if variant else ""
    return [
        f"{stem}{suffix}{shard}.{extension}" for stem in WEIGHT_STEMS for shard in ("", "-*-of-*")
    ]


def find_weight_format(directory: Path) -> tuple[str | None, str] | None:
    """Returns the first of `WEIGHT_FORMATS` that `directory` holds."""
    for weight_format in WEIGHT_FORMATS:
        if any(any(directory.glob(pattern)) for pattern in get_weight_patterns(*weight_format)):
            return weight_format
    return None


def load_model[M: ModelMixin](model_class: type[M], directory: Path) -> M:
    """Loads a diffusers model in fp32 from any of `WEIGHT_FORMATS`.

    Raises `UserError` if a file or a tensor is missing, or a value is not finite."""
    if not (directory / "config.json").is_file():
        missing = "config.json" if directory.is_dir() else "the directory"
        raise UserError(f"{directory}: missing or damaged weights: {missing} does not exist")
    if not (weight_format := find_weight_format(directory)):
        raise UserError(f"{directory}: missing or damaged weights: no .safetensors or .bin file")
    with translate_read_errors(directory):
        model, loading_info = model_class.from_pretrained(
            directory,
            variant=weight_format[0],
            use_safetensors=weight_format[1] == "safetensors",
            dtype=float32,
            local_files_only=True,
            output_loading_info=True,
        )
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise ValueError(f"{len(missing_keys)} tensor(s) missing, such as {missing_keys[0]}")
    require_finite(model.state_dict(), directory)
    return model


def require_finite(tensors: Mapping[str, Tensor], source: object) -> None:
    """Raises a `UserError` that names `source` and the first tensor with a NaN or an infinity."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"{source}: damaged weights: {name} contains NaN or infinite values")


def load_unet(directory: Path) -> UNet2DModel:
    return load_model(UNet2DModel, directory)


def save_unet(unet: ModelMixin, directory: Path) -> None:
    unet.register_to_config(_name_or_path="")  # A shipped model must not contain a local path.
    with silence_logging(diffusers_logging):
        unet.save_config(directory)
    save_tensors(unet.state_dict(), directory / "diffusion_pytorch_model.safetensors")


def read_unet_config(directory: Path) -> dict[str, Any]:
    with translate_read_errors(directory):
        return dict(UNet2DModel.load_config(get_unet_directory(directory), local_files_only=True))


def get_unet_directory(directory: Path) -> Path:
    """Returns the `unet` subdirectory of a pipeline or a model, or else `directory` itself."""
    return directory / "unet" if (directory / "unet").is_dir() else directory


def load_tensors(file: Path) -> dict[str, Tensor]:
    with translate_read_errors(file):
        return load_file(file)


def save_tensors(tensors: Mapping[str, Tensor], file: Path) -> None:
    with translate_write_errors(file):
        save_file({key: t.detach().cpu().contiguous().clone() for key, t in tensors.items()}, file)


def hash_unet(unet: UNet2DModel) -> str:
    """Returns a SHA-256 of the config and the tensors, independent of the file format."""
    settings = sorted((key, str(value)) for key, value in unet.config.items() if key[0] != "_")
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in unet.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def hash_directory(directory: Path) -> str:
    """Returns a SHA-256 of the contents of the weight, config and vocabulary files."""
    digest = hashlib.sha256()
    for file in sorted({file for pattern in HASHED_PATTERNS for file in directory.rglob(pattern)}):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
