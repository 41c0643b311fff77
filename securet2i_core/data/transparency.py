"""Detection of images whose content disappears when their transparency is put on white."""

from collections.abc import Sequence
from itertools import compress

from PIL import Image, ImageStat
from upath import UPath

from securet2i_core.data.image_io import read_images
from securet2i_core.utils.errors import UserError, join_messages

MAX_FLAT_STD = 3
"""An image is flat if no channel has a larger standard deviation, in gray levels."""
THUMBNAIL_SIZE = 128


def require_visible_content(paths: Sequence[UPath]) -> None:
    """Raise one `UserError` naming the images that are flat only because of their transparency."""
    is_hidden = read_images(paths, is_hidden_by_white_background, keep_alpha=True)
    if hidden_paths := list(compress(paths, is_hidden)):
        raise UserError(join_messages(list(map(describe_hidden_content, hidden_paths))))


def describe_hidden_content(path: object) -> str:
    """Return the error message for a file of which `is_hidden_by_white_background` is true."""
    return (
        f"{path}: transparent areas are put on white, and this image is white or transparent "
        "everywhere, so the model sees a blank; save it on the background that it is shown on"
    )


def is_hidden_by_white_background(image: Image.Image) -> bool:
    """Return whether an RGBA `image` is flat on white, and is empty or has contrast on black."""
    if image.mode != "RGBA":
        return False
    thumbnail = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)
    std_on_white, std_on_black = (_compute_std(thumbnail, color) for color in ("white", "black"))
    is_empty = thumbnail.getbbox() is None
    return std_on_white <= MAX_FLAT_STD and (is_empty or std_on_black > 3 * max(std_on_white, 1))


def _compute_std(image: Image.Image, background_color: str) -> float:
    composite = Image.new("RGB", image.size, background_color)
    composite.paste(image, mask=image)
    return max(ImageStat.Stat(composite).stddev)
