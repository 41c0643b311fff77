import io
import random
import shutil

import factories
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.data.dataset import ImageDataset, check_disjoint, load_dataset
from securet2i_core.data.duplicates import compute_fingerprint, find_copies
from securet2i_core.data.image_io import crop_center_square, read_images, to_array, to_image
from securet2i_core.data.transparency import is_hidden_by_white_background
from securet2i_core.utils.errors import UserError


def stack_fingerprints(images):
    return torch.stack([compute_fingerprint(image) for image in images])


def compress(image, quality):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def make_text_page(seed):
    rng, page = random.Random(seed), Image.new("RGB", (425, 550), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(12)
    for top in range(40, 510, 18):
        draw.text((40, top), "".join(rng.choices("etaoinshrdlucmw   ", k=62)), "black", font)
    return page


def make_logo(color):
    logo = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(logo).ellipse((20, 20, 44, 44), color)
    return logo


def test_copies_are_refused_as_permitted_and_skipped_as_others(tmp_path, capsys):
    directories = {
        key: factories.save_images(tmp_path / key, factories.make_images(4, seed, 64))
        for seed, key in enumerate(("forbid", "permit", "others"))
    }
    config = Config(**directories, backbone="b", source="s", target="t")
    shutil.copy(tmp_path / "forbid/forbid2.png", tmp_path / "others/copy.png")
    small = Image.open(tmp_path / "forbid/forbid0.png").resize((40, 40))
    small.save(tmp_path / "others/small.jpg", quality=60)
    assert len(load_dataset(config, 32).select_splits("anchor", "unseen")) == 4
    assert "others: skipped 2 image" in capsys.readouterr().err
    shutil.copy(tmp_path / "others/small.jpg", tmp_path / "permit")
    with pytest.raises(UserError, match=r"small.jpg \(permit\) is a near-copy of .*forbid0.png"):
        load_dataset(config, 32)
    with pytest.raises(UserError, match="permit: the list is empty"):
        load_dataset(config.replace(permit=[]), 32)


def test_whole_images_match_at_any_size_and_mirrored():
    images = [to_image(pixels.numpy()) for pixels in factories.make_images(12, 0, 64)]
    originals = stack_fingerprints(image.resize((300, 200)) for image in images[:8])
    copies = [ImageOps.mirror(compress(image.resize((120, 80)), 50)) for image in images]
    assert find_copies(stack_fingerprints(copies), originals).tolist() == [*range(8), *[-1] * 4]


def test_pages_of_text_match_only_their_own_copies():
    pages = [make_text_page(seed) for seed in range(20)]
    copies = [compress(ImageOps.scale(page, 0.5), 50) for page in pages]
    matches = find_copies(stack_fingerprints(copies), stack_fingerprints(pages[:10]))
    assert matches.tolist() == [*range(10), *[-1] * 10]
    pixels = torch.from_numpy(np.stack([to_array(crop_center_square(page, 32)) for page in pages]))
    dataset = ImageDataset.from_pixels("forbid", pixels)
    check_disjoint(dataset[:10], dataset[10:])


def test_drawings_that_differ_in_one_part_do_not_match():
    drawings = [Image.new("RGB", (160, 160), "white") for _ in range(2)]
    for drawing, top in zip(drawings, (50, 100), strict=True):
        ImageDraw.Draw(drawing).ellipse((30, 10, 130, 150), "red")
        ImageDraw.Draw(drawing).rectangle((20, top, 32, top + 12), "black")
    fingerprints = stack_fingerprints(drawings)
    assert find_copies(fingerprints, fingerprints[:1]).tolist() == [0, -1]


def test_flat_images_match_only_the_same_color():
    flat = stack_fingerprints(Image.new("RGB", (9, 5), color) for color in ("white", "red", "gray"))
    assert find_copies(flat, flat[:2]).tolist() == [0, 1, -1]
    assert find_copies(flat, flat[:0]).tolist() == [-1] * 3


@factories.needs_shared
def test_real_images_match_their_jpegs_and_nothing_else():
    paths = sorted(factories.SHARED.glob("data/cifar10/*/00[0-4]?.jpg"))
    images = read_images(list(map(UPath, paths)))
    originals = stack_fingerprints(images)
    assert (find_copies(originals[::2], originals[1::2]) == -1).all()
    copies = stack_fingerprints(compress(image, 50) for image in images)
    assert find_copies(copies, originals).tolist() == list(range(len(images)))


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (make_logo("white"), True),
        (make_logo("#fafafa"), True),
        (Image.new("RGBA", (8, 8)), True),
        (make_logo("black"), False),
        (Image.new("RGBA", (8, 8), "white"), False),
        (Image.new("RGB", (8, 8), "white"), False),
    ],
)
def test_content_hidden_by_the_white_background_is_detected(image, expected):
    assert is_hidden_by_white_background(image) == expected


def test_forbidden_white_logo_on_transparency_is_named(tmp_path):
    for color in ("black", "white"):
        make_logo(color).save(tmp_path / f"{color}.png")
    with pytest.raises(UserError, match=r"^\S*white\.png: transparent areas are put on white"):
        ImageDataset.from_sources("forbid", [str(tmp_path)], 32)
