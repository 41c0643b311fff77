"""What the benchmarks compare against, written as a user of each library would write it."""

import sys
from itertools import pairwise

import torch
from diffusers import DDIMScheduler, UNet2DModel
from upath import UPath

import ray_jobs  # noqa: F401  It sets the same library defaults as a command has.
from securet2i_core.config.loader import load_config
from securet2i_core.routes import get_config_route
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.training.executor import Executor
from securet2i_core.utils.device import get_device, keep_freed_memory
from securet2i_core.utils.timer import PhaseTimer


class PlainDiffusers:
    """DiffusionCLIP's edit in fp32, with stock modules and every step."""

    def __init__(self, model, timesteps):
        self.backbone, self.unet = (
            UNet2DModel.from_pretrained(model / name).to(get_device())
            for name in ("backbone", "unet")
        )
        self.alphas, self.timesteps = DDIMScheduler().alphas_cumprod, timesteps

    def step(self, unet, x, t, s):
        noise, alpha_t = unet(x, t).sample, self.alphas[t]
        alpha_s = torch.tensor(1.0) if s is None else self.alphas[s]
        clean = (x - (1 - alpha_t).sqrt() * noise) / alpha_t.sqrt()
        return alpha_s.sqrt() * clean + (1 - alpha_s).sqrt() * noise

    @torch.no_grad()
    def edit(self, pixels):
        x = pixels.to(get_device()) / 127.5 - 1
        for t, s in pairwise(self.timesteps):
            x = self.step(self.backbone, x, t, s)
        for t, s in pairwise([*self.timesteps[::-1], None]):
            x = self.step(self.unet, x, t, s)
        return ((x + 1) * 127.5).round().clamp(0, 255).cpu()


def run_bare_protection(preset, output_directory, *overrides):
    """`securet2i run PRESET`, without Ray and MLflow."""
    config, timer = load_config(preset, overrides), PhaseTimer()
    plan = get_config_route(config).plan_protection(config)
    run_directory = RunDirectory(UPath(output_directory))
    with run_directory.acquire_lock():
        run_directory.write_config(plan.config)
        run = plan.execute(Executor(), run_directory, timer)
        run.finish(run.metrics | {"seconds": timer.get_seconds(), "mlflow": {"run_id": None}})


if __name__ == "__main__":
    keep_freed_memory()
    run_bare_protection(*sys.argv[1:])
