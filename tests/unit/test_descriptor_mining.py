import pytest
import torch

from securet2i_core.descriptor.mining import NEIGHBORHOOD_SIZE, NeighborSampler
from securet2i_core.descriptor.network import CopyDescriptor
from securet2i_core.ops.rng import create_generator, seed_initialization


def create_sampler(image_count, batch_size):
    generator = create_generator("sources", image_count)
    sources = torch.randint(256, (image_count, 3, 4, 4), generator=generator, dtype=torch.uint8)
    with seed_initialization(0):
        return NeighborSampler(CopyDescriptor(16), sources, batch_size, side=32, seed=0)


@pytest.mark.parametrize(
    ("image_count", "batch_size", "expected_count"), [(4, 4, 4), (9, 512, 8), (40, 18, 16)]
)
def test_a_batch_never_repeats_an_image(image_count, batch_size, expected_count):
    sampler = create_sampler(image_count, batch_size)
    for update in range(10):
        indices = sampler.sample_indices(update).tolist()
        assert len(indices) == len(set(indices)) == expected_count


def test_each_worker_receives_images_that_are_close_to_each_other():
    sampler, worker_count = create_sampler(200, 2 * NEIGHBORHOOD_SIZE), 2
    cosines = []
    for update in range(20):
        indices = sampler.sample_indices(update)
        for rank in range(worker_count):
            descriptors = sampler.descriptors[indices[rank::worker_count]]
            cosines.append(1 - torch.pdist(descriptors).square() / 2)
    all_cosines = 1 - torch.pdist(sampler.descriptors).square() / 2
    assert torch.cat(cosines).median() > all_cosines.quantile(0.75)


def test_resuming_at_the_start_of_a_round_gives_the_same_batches():
    sampler, resumed = create_sampler(20, 8), create_sampler(20, 8)
    for update in range(sampler.round_length):
        sampler.sample_indices(update)
    first_round_images = sampler.images
    for update in range(sampler.round_length, sampler.round_length + 3):
        assert sampler.sample_indices(update).equal(resumed.sample_indices(update))
    assert sampler.images.equal(resumed.images)
    assert not sampler.images.equal(first_round_images)
