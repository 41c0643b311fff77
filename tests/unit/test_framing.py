"""Random framings, compared with Pillow's, and the whole photographs that they are taken from."""

from random import Random

import factories
import pytest
import torch
import torch.nn.functional as F
from latent_factories import read_photo
from upath import UPath

from securet2i_core.data import corruption_steps
from securet2i_core.data.corruptions import REFRAMINGS
from securet2i_core.data.dataset import ImageDataset
from securet2i_core.data.image_io import crop_center_square
from securet2i_core.data.photos import to_batch
from securet2i_core.ops.framing import Framing
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng

SAMPLE_COUNT = 1500


def compute_thumbnail(image):
    return F.avg_pool2d(to_float(to_batch(crop_center_square(image, 32))), 2)


@pytest.mark.parametrize("size", [(96, 64), (64, 112), (64, 64)])
@pytest.mark.parametrize("name", REFRAMINGS)
def test_some_framing_gives_the_center_square_of_each_reframed_copy(size, name):
    photo = read_photo("coffee").resize(size)
    if name == "off-center square" and size[0] == size[1]:
        photo = photo.resize((80, 64))  # A crop of a square is `random_affine`'s.
    expected = compute_thumbnail(REFRAMINGS[name].apply_to_image(photo, 0))
    ratios = torch.full((SAMPLE_COUNT,), photo.width / photo.height)
    squares = to_float(to_batch(photo.resize((48, 48)))).expand(SAMPLE_COUNT, -1, -1, -1)
    views = Framing.sample(BatchRng(SAMPLE_COUNT, 0), ratios).render(squares, 16)
    assert (views - expected).abs().mean((1, 2, 3)).min() < 0.04
    assert (compute_thumbnail(photo) - expected).abs().mean() > 0.15


def test_a_square_image_is_squeezed_into_a_letterbox():
    photo = read_photo("coffee").resize((32, 32))
    rows = to_batch(corruption_steps.letterbox_to_square(photo, Random(0)))[0].amax((0, 2))
    assert (rows == 0).tolist() == [True] * 4 + [False] * 24 + [True] * 4


def test_a_dataset_keeps_the_whole_of_forbidden_photographs_alone(tmp_path):
    read_photo("coffee").resize((300, 200)).save(file := UPath(tmp_path / "wide.png"))
    forbid, permit = (ImageDataset.from_paths(split, [file], 32) for split in ("forbid", "permit"))
    assert torch.equal(forbid.inputs, permit.inputs) and not permit.photos
    others = ImageDataset.from_pixels("anchor", factories.make_images(2, 0, 32))
    (*squares, photo) = (others + forbid).get_photos()
    assert torch.equal(torch.stack(squares), others.inputs) and photo.shape == (3, 32, 48)
    assert (photo[:, :, 8:40].float() - forbid.inputs[0]).abs().mean() < 1
    assert not (others + forbid).select_splits("anchor").photos
