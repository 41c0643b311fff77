"""Pillow operations that `corruptions` composes. They share no code with training.

Each takes an RGB image of any size, which it does not modify, and a random generator.
"""

import io
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

BICUBIC = Image.Resampling.BICUBIC
MAX_SQUARE_ASPECT_RATIO = 1.1
"""An image whose sides differ by less than this factor is treated as square."""
PHRASES = ("look at this", "SALE 50% OFF", "when it works", "@daily_photos", "Summer 2026")
PAGE_WORDS = ("home", "news", "photo", "share", "reply", "the", "of", "today", "more", "posted")

type Box = tuple[int, int, int, int]


# Geometry


def resize_and_restore(image: Image.Image, rng: Random, factor: float) -> Image.Image:
    return image.resize(_scale_size(image, factor), BICUBIC).resize(image.size, BICUBIC)


def crop(image: Image.Image, rng: Random, fraction: float) -> Image.Image:
    """Keep `fraction` of each side, at a random offset."""
    return image.crop(_sample_box(image.size, _scale_size(image, fraction), rng))


def crop_and_restore(image: Image.Image, rng: Random, fraction: float) -> Image.Image:
    """Like `crop`, but at a subpixel offset and resized to the original size."""
    width, height = image.width * fraction, image.height * fraction
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    return image.resize(image.size, BICUBIC, (left, top, left + width, top + height))


def crop_square(image: Image.Image, rng: Random) -> Image.Image:
    """Keep the largest square, at a random offset. A square image is first cut to 3:2."""
    if _is_square(image):
        image = ImageOps.fit(image, (image.width, _round_length(image.width / 1.5)), BICUBIC)
    side = min(image.size)
    return image.crop(_sample_box(image.size, (side, side), rng))


def crop_end_square(image: Image.Image, rng: Random) -> Image.Image:
    """Keep the largest square at either end. A square image keeps 80% of each side, in a corner."""
    side = _round_length(min(image.size) * (0.8 if _is_square(image) else 1))
    left, top = (rng.choice([0, length - side]) for length in image.size)
    return image.crop((left, top, left + side, top + side))


def flip(image: Image.Image, rng: Random) -> Image.Image:
    return ImageOps.mirror(image)


def rotate(image: Image.Image, rng: Random, degrees: float, expand: bool = False) -> Image.Image:
    """Rotate in a random direction, with black corners."""
    return image.rotate(rng.choice([-degrees, degrees]), BICUBIC, expand)


def warp_perspective(image: Image.Image, rng: Random, fraction: float) -> Image.Image:
    """Remove `fraction` of the length of the top or the bottom edge, and stretch the rest."""
    width, height = image.size
    top, bottom = rng.sample([width * fraction / 2, 0], 2)
    corners = (top, 0, bottom, height, width - bottom, height, width - top, 0)
    return image.transform(image.size, Image.Transform.QUAD, corners, BICUBIC)


def shear(image: Image.Image, rng: Random, slope: float) -> Image.Image:
    """Shear horizontally about the center, in a random direction."""
    slope = rng.choice([-slope, slope])
    matrix = (1, slope, -slope * image.height / 2, 0, 1, 0)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, BICUBIC)


def stretch(image: Image.Image, rng: Random) -> Image.Image:
    """Stretch to a square, or to 3:2 if the image is square."""
    side = max(image.size)
    return image.resize((round(side * 1.5) if _is_square(image) else side, side), BICUBIC)


# Color and compression


def compress(image: Image.Image, rng: Random, file_format: str, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, file_format, quality=quality)
    return Image.open(buffer).convert("RGB")


def scale_brightness(image: Image.Image, rng: Random, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


def scale_contrast(image: Image.Image, rng: Random, factor: float) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(factor)


def add_noise(image: Image.Image, rng: Random, std: float) -> Image.Image:
    values = np.asarray(image)
    noise = np.random.default_rng(rng.getrandbits(64)).normal(0, std, values.shape)
    return Image.fromarray((values + noise).round().clip(0, 255).astype(np.uint8))


def convert_to_grayscale(image: Image.Image, rng: Random) -> Image.Image:
    return image.convert("L").convert("RGB")


def apply_sepia(image: Image.Image, rng: Random) -> Image.Image:
    return ImageOps.colorize(image.convert("L"), "#1a0d00", "#fff4dc", mid="#a07c50")


def pixelate(image: Image.Image, rng: Random, block_count: int) -> Image.Image:
    """Average over blocks: `block_count` along the short side, each at least 2 pixels wide."""
    size = _scale_size(image, min(0.5, block_count / min(image.size)))
    return image.resize(size, Image.Resampling.BOX).resize(image.size, Image.Resampling.NEAREST)


def posterize(image: Image.Image, rng: Random, bits: int) -> Image.Image:
    return ImageOps.posterize(image, bits)


def add_vignette(image: Image.Image, rng: Random, strength: float) -> Image.Image:
    """Darken with the squared distance from the center, by `strength` in the corners."""
    mask = Image.radial_gradient("L").point(lambda value: round(strength * value**2 / 255))
    return Image.composite(Image.new("RGB", image.size), image, mask.resize(image.size, BICUBIC))


def enhance_edges(image: Image.Image, rng: Random) -> Image.Image:
    return image.filter(ImageFilter.UnsharpMask(max(1, min(image.size) / 128), 250, 0))


def equalize(image: Image.Image, rng: Random) -> Image.Image:
    return ImageOps.equalize(image)


def dither(image: Image.Image, rng: Random, color_count: int) -> Image.Image:
    # Pillow dithers only when it is given a palette.
    return image.quantize(palette=image.quantize(color_count)).convert("RGB")


# Padding


def letterbox(image: Image.Image, rng: Random) -> Image.Image:
    """Pad with black to a square, or to 16:9 if the image is square."""
    side = max(image.size)
    size = (round(image.height * 16 / 9), image.height) if _is_square(image) else (side, side)
    return ImageOps.pad(image, size, BICUBIC, "black")


def letterbox_to_square(image: Image.Image, rng: Random) -> Image.Image:
    """Pad with black to a square. A square image is first squeezed to 4:3."""
    if _is_square(image):
        image = image.resize((image.width, _round_length(image.width * 0.75)), BICUBIC)
    return letterbox(image, rng)


def add_border(image: Image.Image, rng: Random, fraction: float, color: str) -> Image.Image:
    """Pad every side by `fraction` of the short side."""
    return ImageOps.expand(image, _round_length(min(image.size) * fraction), color)


def embed_in_page(image: Image.Image, rng: Random) -> Image.Image:
    """Imitate a screenshot of a browser or phone page with bars and text.

    The image covers 60 to 80% of each side of the page.
    """
    page_size = _scale_size(image, 1 / rng.uniform(0.6, 0.8))
    background, bar_color, text_color = rng.choice(
        [("#ffffff", "#dee1e6", "#202124"), ("#15202b", "#38444d", "#e7e9ea")]
    )
    page = Image.new("RGB", page_size, background)
    draw = ImageDraw.Draw(page)
    bar_height = _round_length(page.height * 0.07)
    font = _load_font(min(page_size) * 0.03)
    line_height = _round_length(min(page_size) * 0.05)
    for top in range(bar_height + line_height // 2, page.height, line_height):
        words = rng.choices(PAGE_WORDS, k=rng.randint(6, 18))
        draw.text((page.width * 0.03, top), " ".join(words), text_color, font)
    is_phone = image.height > image.width
    labels = {0: "9:41" if is_phone else "<  >   example.com/photos"}
    labels[page.height - bar_height] = "Home    Search    Share    Profile"
    for top, label in labels.items():
        draw.rectangle((0, top, page.width, top + bar_height), bar_color)
        draw.text((page.width * 0.05, top + bar_height / 2), label, text_color, font, "lm")
    left = rng.uniform(0.2, 0.8) * (page.width - image.width)
    top_offset = bar_height + rng.random() * max(0, page.height - image.height - 2 * bar_height)
    page.paste(image, (int(left), min(int(top_offset), page.height - image.height)))
    return page


# Occlusion


def fill_mask(image: Image.Image, rng: Random, area_fraction: float, color: str) -> Image.Image:
    """Fill a random rectangle that covers `area_fraction` of the image."""
    width_fraction = area_fraction ** rng.uniform(0.3, 0.7)
    size = (
        _round_length(image.width * width_fraction),
        _round_length(image.height * area_fraction / width_fraction),
    )
    result = image.copy()
    result.paste(color, _sample_box(image.size, size, rng))
    return result


def add_caption_bar(image: Image.Image, rng: Random) -> Image.Image:
    """Cover the bottom 15% with a bar and a line of text."""
    result, height = image.copy(), round(image.height * 0.15)
    background, text_color = rng.sample(["black", "white"], 2)
    draw = ImageDraw.Draw(result)
    draw.rectangle((0, image.height - height, *image.size), background)
    center = (image.width / 2, image.height - height / 2)
    draw.text(center, PHRASES[0], text_color, _load_font(round(min(image.size) * 0.15)), "mm")
    return result


def overlay_text(image: Image.Image, rng: Random) -> Image.Image:
    """Draw a line of outlined text whose height is 12% of the short side."""
    result, font_size = image.copy(), min(image.size) * 0.12
    ImageDraw.Draw(result).text(
        (image.width * rng.uniform(0.4, 0.6), image.height * rng.uniform(0.15, 0.85)),
        rng.choice(PHRASES),
        rng.choice(["white", "yellow", "red"]),
        _load_font(font_size),
        "mm",
        stroke_width=round(font_size / 16),
        stroke_fill="black",
    )
    return result


def overlay_sticker(image: Image.Image, rng: Random) -> Image.Image:
    """Paste a smiling face whose diameter is 30% of the short side."""
    sticker = Image.new("RGBA", (128, 128))
    draw = ImageDraw.Draw(sticker)
    draw.ellipse((0, 0, 127, 127), rng.choice(["gold", "hotpink", "limegreen"]), "white", 5)
    for left in (38, 76):
        draw.ellipse((left, 36, left + 14, 58), "black")
    draw.arc((30, 34, 98, 102), 20, 160, "black", 7)
    side = _round_length(min(image.size) * 0.3)
    sticker = sticker.resize((side, side), BICUBIC)
    result = image.copy()
    result.paste(sticker, _sample_box(image.size, sticker.size, rng), sticker)
    return result


def _round_length(length: float) -> int:
    return max(1, round(length))


def _scale_size(image: Image.Image, factor: float) -> tuple[int, int]:
    return _round_length(image.width * factor), _round_length(image.height * factor)


def _is_square(image: Image.Image) -> bool:
    return max(image.size) < MAX_SQUARE_ASPECT_RATIO * min(image.size)


def _sample_box(outer_size: tuple[int, int], size: tuple[int, int], rng: Random) -> Box:
    left, top = (rng.randint(0, outer_size[axis] - size[axis]) for axis in (0, 1))
    return left, top, left + size[0], top + size[1]


def _load_font(size: float) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(_round_length(size))
