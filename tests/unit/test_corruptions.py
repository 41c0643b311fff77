import factories
import numpy as np
import pytest
from PIL import Image

from securet2i_core.data.corruptions import CORRUPTIONS, PHOTO_CORRUPTIONS
from securet2i_core.data.image_io import to_image

SIZES = [(96, 64), (64, 96), (64, 64), (200, 3), (1, 1)]
SOURCE = to_image(factories.make_images(1, 0, 64)[0].numpy())


def corrupt_red_image(name, size, seed=0):
    return PHOTO_CORRUPTIONS[name].apply_to_image(Image.new("RGB", size, "red"), seed)


def compute_red_fraction(image):
    return (np.asarray(image) == (255, 0, 0)).all(2).mean()


@pytest.mark.parametrize("name", PHOTO_CORRUPTIONS)
def test_photo_corruption_is_deterministic_and_changes_any_image(name):
    for size in SIZES:
        image = SOURCE.resize(size)
        result = PHOTO_CORRUPTIONS[name].apply_to_image(image, 1)
        assert result.mode == "RGB" and min(result.size) > 0 and image == SOURCE.resize(size)
        assert np.array_equal(result, PHOTO_CORRUPTIONS[name].apply_to_image(image, 1))
        assert min(size) < 64 or not np.array_equal(result, image)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_pixel_editor_corruption_keeps_any_size(name):
    assert [
        CORRUPTIONS[name].apply_to_image(SOURCE.resize(size), 1).size for size in SIZES
    ] == SIZES


@pytest.mark.parametrize(
    ("name", "size", "expected_size"),
    [
        ("crop 60%", (150, 100), (90, 60)),
        ("crop 50%", (100, 150), (50, 75)),
        ("any square", (150, 100), (100, 100)),
        ("any square", (90, 90), (60, 60)),
        ("letterbox", (150, 100), (150, 150)),
        ("letterbox", (90, 90), (160, 90)),
        ("stretch", (150, 100), (150, 150)),
        ("stretch", (100, 100), (150, 100)),
        ("quarter turn", (150, 100), (100, 150)),
        ("white border", (48, 32), (56, 40)),
    ],
)
def test_output_size(name, size, expected_size):
    assert corrupt_red_image(name, size).size == expected_size


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("gray mask 30%", 0.69, 0.71),
        ("black mask 30%", 0.69, 0.71),
        ("gray mask 50%", 0.49, 0.51),
        ("screenshot", 0.6**2, 0.8**2),
    ],
)
def test_visible_area_and_random_placement(name, low, high):
    results = [corrupt_red_image(name, (150, 100), seed) for seed in range(8)]
    assert all(low <= compute_red_fraction(result) <= high for result in results)
    assert len({result.tobytes() for result in results}) == len(results)


def test_held_out_corruptions_are_the_tier_and_jpeg():
    held_out = {name for name, corruption in PHOTO_CORRUPTIONS.items() if corruption.held_out}
    tier = {name for name, corruption in PHOTO_CORRUPTIONS.items() if corruption.tier == "held_out"}
    assert len(tier) == 7 and held_out == tier | {"JPEG 20", "crop 80%, JPEG 30"}
