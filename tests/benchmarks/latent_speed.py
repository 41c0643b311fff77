"""The latent route's sections of `speed.py`, on Stable Diffusion's VAE."""

import base64
from functools import cached_property
from pathlib import Path

import torch
from diffusers import AutoencoderKL
from harness import BARE_PROGRAM, PAPER_EPOCHS, Benchmark, print_row, read_metrics, time_call
from upath import UPath

import securet2i
from securet2i_core.data.image_io import read_image
from securet2i_core.data.photos import resize_to_resolution, to_batch
from securet2i_core.ops.pixels import to_float
from securet2i_core.utils.device import get_device

PRESET, LIST_LENGTH = "stable_diffusion", 50
ADDED_START, ADDED_COUNT = 100, 5
CHECKED_START, CHECKED_COUNT = 200, 1000
"""These ranges of the images follow the default run's lists."""


class LatentBenchmark(Benchmark):
    sections = (
        *("startup", "protect", "update", "check", "encoder", "edit", "served", "job"),
        *("overhead", "scaling", "long_list"),
    )

    @cached_property
    def cache(self):
        return self.create_directory()

    def write_settings(self, forbid_count, permit_count):
        return [
            f"forbid={self.write_list(0, forbid_count)}",
            f"permit={self.write_list(forbid_count, permit_count)}",
            f"resolution={self.arguments.resolution}",
        ]

    def run_protection(self, count, *settings, cache=None, **options):
        """Return the command's measurement and its run directory."""
        words = ["run", PRESET, *self.write_settings(count, count), *settings]
        run = self.create_directory()
        return self.run_command(*words, "--out", run, cache=cache or self.cache, **options), run

    @cached_property
    def first_protection(self):
        """It fills `cache`."""
        return self.run_protection(LIST_LENGTH)

    @property
    def run(self):
        return self.arguments.run or self.first_protection[1]

    def load_batch(self, index):
        image = resize_to_resolution(
            read_image(UPath(self.files[index])), self.arguments.resolution
        )
        return to_float(to_batch(image)).contiguous().to(get_device())

    def load_vae(self, name):
        vae = AutoencoderKL.from_pretrained(self.run / name, subfolder="vae").to(get_device())
        vae.requires_grad_(False).encode(torch.zeros(1, 3, 64, 64, device=get_device()))
        return vae

    def time_stock_encodes(self, start, count):
        """Return the mean seconds that stock diffusers takes for one of these images."""
        vae, batches = self.load_vae("editor"), map(self.load_batch, range(start, start + count))
        return time_call(lambda: [vae.encode(batch) for batch in batches])[0] / count

    @cached_property
    def encode_seconds(self):
        return self.time_stock_encodes(ADDED_START, ADDED_COUNT)

    @cached_property
    def paper_seconds(self):
        """Each epoch and each image does the same work, so those that were not run are added."""
        count, epochs = self.arguments.paper_images, self.arguments.paper_epochs
        settings = ("recipe=paper", f"paper.epochs={epochs}", "vae.decoded_images=0")
        paper, run = self.run_protection(count, *settings)
        # The job also encodes each target once, which more epochs do not repeat.
        targets = 2 * count * self.time_stock_encodes(0, min(2 * count, ADDED_COUNT))
        training = read_metrics(run)["training_seconds"]["paper"] - targets
        extra = (LIST_LENGTH / count - 1) * targets
        return paper.seconds + extra + training * (LIST_LENGTH / count * PAPER_EPOCHS / epochs - 1)

    def print_protection(self, work, measured, run):
        metrics, arguments = read_metrics(run), self.arguments
        name = f"paper, from {arguments.paper_epochs} epochs on {arguments.paper_images} a list"
        counts = f"{metrics['forbid']['blocked']} blocked, {metrics['permit']['kept']} kept"
        print_row(work, measured, self.paper_seconds, name, counts)

    def time_protect(self):
        self.print_protection("Protect 50 + 50, empty cache", *self.first_protection)
        self.print_protection("The same, with the fit cached", *self.run_protection(LIST_LENGTH))

    def print_update(self, work, measured):
        print_row(work, measured, self.encode_seconds, "one stock encode")

    def get_update_words(self, run, start=ADDED_START):
        added = self.write_list(start, ADDED_COUNT)
        return ["update", run, "--add", added, "--out", self.create_directory()]

    def time_update(self):
        self.print_update("`update`, adding 5", self.run_command(*self.get_update_words(self.run)))
        added, output_directory = self.write_list(ADDED_START, ADDED_COUNT), self.create_directory()
        seconds, _ = time_call(lambda: securet2i.update(self.run, output_directory, added))
        self.print_update("The same, from Python", seconds)

    def time_job(self):
        words = self.get_update_words(self.run)
        with self.start_cluster(self.cache) as options:
            # A job's memory is the cluster's, which is not the command's child.
            seconds = self.run_command(*words, **options).seconds
        assert read_metrics(words[-1])["lineage"]["added"] == ADDED_COUNT, "the job failed"
        self.print_update("`update`, adding 5, by `ray job submit`", seconds)

    def time_long_list(self):
        lists, run = self.write_settings(475, LIST_LENGTH), self.create_directory()
        measured = self.run_command("run", PRESET, *lists, "--out", run, cache=self.cache)
        print_row("Protect 475 + 50", measured)
        words = self.get_update_words(run, 475 + LIST_LENGTH)
        self.print_update("`update`, adding 5 to those", self.run_command(*words))

    def time_check(self):
        for count in (10, CHECKED_COUNT):
            measured = self.run_command("check", self.run, self.write_list(CHECKED_START, count))
            print_row(
                f"`check`, {count} images", measured, count * self.encode_seconds, "stock encodes"
            )

    def time_encoder(self):
        vaes = [self.load_vae(name) for name in ("protected", "editor")]
        for name, index in (("a forbidden", 0), ("an unlisted", ADDED_START)):
            batch = self.load_batch(index)
            seconds = [time_call(lambda v=vae, x=batch: v.encode(x))[0] for vae in 2 * vaes]
            work = f"The protected encoder in diffusers, {name} image"
            print_row(work, min(seconds[::2]), min(seconds[1::2]), "the stock encoder")

    @cached_property
    def reconstruction_seconds(self):
        vae, batch = self.load_vae("protected"), self.load_batch(ADDED_START)
        return time_call(lambda: vae.decode(vae.encode(batch).latent_dist.mode()))[0]

    def time_edit(self):
        model, image = self.run / "protected", self.files[ADDED_START]
        baseline = (self.reconstruction_seconds, "diffusers, loaded")
        measured = self.run_command("edit", model, image, "--out", self.create_directory())
        print_row("`edit`, one image", measured, *baseline)
        seconds, _ = time_call(lambda: securet2i.edit(model, image, self.create_directory()))
        print_row("The same, from Python", seconds, *baseline)

    def time_served(self):
        content = base64.b64encode(Path(self.files[ADDED_START]).read_bytes()).decode()
        seconds = self.time_request(self.run, [content])
        print_row("The served model, one image", seconds, self.reconstruction_seconds, "diffusers")

    def time_overhead(self):
        count = self.arguments.count
        ours, _ = self.run_protection(count, cache=self.create_directory())
        words = [PRESET, self.create_directory(), *self.write_settings(count, count)]
        bare = self.run_command(*words, cache=self.create_directory(), program=BARE_PROGRAM)
        print_row(
            f"A default run of {count} + {count}", ours, bare.seconds, "without Ray and MLflow"
        )

    def time_scaling(self):
        self.run_protection(1)  # Fills the cache.
        for count in (self.arguments.count, 10 * self.arguments.count):
            measured, run = self.run_protection(count)
            print_row(f"`protect`, {count} + {count} images", measured)
            edit = ["edit", run / "protected", self.write_list(0, count), "--out"]
            print_row(f"`edit`, {count} images", self.run_command(*edit, self.create_directory()))
            for command in ("audit", "evaluate"):
                print_row(f"`{command}`, {count} + {count} images", self.run_command(command, run))
