"""What only a GPU does: CUDA_VISIBLE_DEVICES=0 pytest tests/integration/test_gpu.py"""

import os

import factories
import pytest
import torch
from upath import UPath

from ray_jobs.runtime.executor import open_ray_executor
from securet2i_core.gating.unet.noised_sampler import NoisedSampler
from securet2i_core.gating.unet.samplers import ClassImages, move_to_device
from securet2i_core.ops import schedule
from securet2i_core.ops.dct import FrequencyResponse
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng
from securet2i_core.training.executor import Job
from securet2i_core.utils.device import get_device, is_gpu_active

pytestmark = pytest.mark.skipif(not is_gpu_active(), reason="needs a GPU")


@pytest.mark.parametrize(("inverts", "masked"), [(True, False), (False, True)])
def test_detector_samples_are_distributed_as_on_the_cpu(inverts, masked):
    pixels = factories.make_images(8, seed=0)
    x = to_float(pixels)
    latents = schedule.add_noise(x, 350, BatchRng(8, 0).normal(3, 16, 16))
    listed, edit = (
        ClassImages.from_pixels(pixels, latents, torch.ones(8), 16),
        FrequencyResponse.fit(x, x.flip(1)),
    )
    sampler = NoisedSampler(
        listed, listed, x, x, torch.ones(8), 16, 350, inverts, masked, inverts, edit
    )
    for sample in (NoisedSampler.sample_positives, NoisedSampler.sample_negatives):
        with get_device():
            on_gpu = sample(move_to_device(sampler, get_device()), BatchRng(8192, 0))["x_t"]
        on_cpu = sample(sampler, BatchRng(8192, 0))["x_t"]
        assert on_gpu.is_cuda
        moments = (torch.std_mean(rows.cpu(), 0) for rows in (on_gpu, on_cpu))
        torch.testing.assert_close(*moments, atol=0.05, rtol=0)


@pytest.mark.parametrize("gpu", [True, False])
def test_every_process_takes_the_device_asked_for_and_maps_share_one(workspace, tmp_path, gpu):
    def get_device_and_pid(x):
        return torch.tensor([is_gpu_active(), os.getpid()]).expand(len(x), 2)

    job = Job("device", UPath(tmp_path / "job"), lambda *_: [float(is_gpu_active())])
    with open_ray_executor(workspace.config(gpu=gpu), UPath(tmp_path)) as executor:
        rows = torch.cat(
            [executor.map("", get_device_and_pid, {"x": torch.zeros(8)}, 1024) for _ in range(2)]
        )
        executor.fit([job])
        assert is_gpu_active() == gpu
    assert (rows[:, 0] == gpu).all() and job.read_record()["curve"] == [gpu]
    assert is_gpu_active() and (not gpu or len(rows[:, 1].unique()) == 1)
