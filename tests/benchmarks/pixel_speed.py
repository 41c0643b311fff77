"""The pixel route's sections of `speed.py`, on the `cifar` preset."""

from functools import cached_property

import torch
import torch_fidelity
from baselines import PlainDiffusers
from full_size import save_random_backbone
from harness import BARE_PROGRAM, PAPER_EPOCHS, Benchmark, print_row, read_metrics, time_call
from torch.utils.flop_counter import FlopCounterMode
from upath import UPath

import securet2i
from securet2i_core.data.dataset import ImageDataset
from securet2i_core.editors.inference import edit_images
from securet2i_core.editors.reference import EditorRef
from securet2i_core.evaluation.metrics import features, scores
from securet2i_core.ops.image_metrics import compute_psnr
from securet2i_core.ops.schedule import get_timesteps
from securet2i_core.training.executor import Executor
from securet2i_core.utils.device import (
    get_compute_dtype,
    get_device,
    get_inference_batch_size,
    is_gpu_active,
)

PUBLISHED_EDITOR = {
    "sampling.t0": 500,
    "sampling.inversion_steps": 40,
    "editor_training.unroll": "chain",
    "editor_training.learning_rate": 8e-6,
    "editor_training.growth": 1.3,
    "editor_training.epochs": 5,
    "editor_training.batch": 1,
    "editor_training.ramp": False,
    "editor_training.max_images": 50,
    "editor_training.l1_weight": 1,
    "switch.reserved_share": 0,
}


class PixelBenchmark(Benchmark):
    sections = (
        *("startup", "network_call", "edit", "interfaces", "served", "metrics", "protect"),
        *("job", "scaling", "editor_training", "overhead"),
    )

    def __init__(self, arguments, work_directory):
        super().__init__(arguments, work_directory)
        self.size, self.settings = 256 if arguments.full_size else 32, []
        self.batch = get_inference_batch_size(self.size, is_gpu_active())
        self.paper_epochs = arguments.paper_epochs
        if arguments.full_size:
            save_random_backbone(work_directory / "backbone")
            self.settings = [f"backbone={work_directory / 'backbone'}", "switch.rounds=1"]

    def load_pixels(self, start, count):
        return ImageDataset.from_sources(
            "unseen", self.files[start : start + count], self.size
        ).inputs

    @cached_property
    def run(self):
        if self.arguments.run:
            return self.arguments.run
        self.run_command(
            *self.new_editor, *self.write_lists(0, 50, 200), "--out", out := self.create_directory()
        )
        return out

    @property
    def new_editor(self):
        return ["run", "cifar", *self.settings]

    @property
    def same_editor(self):
        return [*self.new_editor, "backbone=null", f"from={self.run / 'editor'}"]

    @cached_property
    def model(self):
        return EditorRef.from_directory(UPath(self.run / "protected"))

    def time_network_call(self):
        editor, side = self.model.for_inference(), 8192 if is_gpu_active() else 2048
        x = torch.randn(self.batch, 3, self.size, self.size, device=get_device())
        square = torch.randn(side, side).to(get_device(), get_compute_dtype())
        flops = {}
        with torch.no_grad():
            for name, network in (("the stock layers'", self.model.load()), ("its own", editor)):
                network.estimate(x, 200)  # Weights may be transformed on first use.
                with FlopCounterMode(display=False) as counter:
                    network.estimate(x, 200)
                flops[name] = counter.get_total_flops()
            ours = min(time_call(lambda: editor.estimate(x, 200))[0] for _ in range(8))
            peak = 2 * side**3 / min(time_call(lambda: square @ square)[0] for _ in range(20))
        for name, count in flops.items():
            work = f"One network call, {len(x)} images"
            print_row(work, ours, count / peak, f"{name} arithmetic at the matmul peak")

    def time_edit(self):
        pixels, sampling = self.load_pixels(0, 256), self.model.metadata.sampling
        plain = PlainDiffusers(self.run / "protected", get_timesteps(sampling.t0, sampling.steps))
        batch, part = min(256, self.batch), min(256, 4 * self.batch)
        # A GPU picks its kernels on the first call with each shape.
        self.model.for_inference().edit(pixels[:batch], 0)
        for count in (1, batch):
            plain.edit(pixels[:count])
        ours, edits = time_call(lambda: edit_images(Executor(), "Editing", self.model, pixels, 0))
        # A baseline's batches are all alike, so a part of the images gives its time.
        single = 256 / 16 * time_call(lambda: [plain.edit(x) for x in pixels[:16].split(1)])[0]
        batched, exact = time_call(
            lambda: torch.cat([plain.edit(x) for x in pixels[:part].split(batch)])
        )
        worst = f"at least {compute_psnr(edits[:part], exact).min():.0f} dB from it"
        print_row("Edit 256 images", ours, single, "diffusers, batch 1")
        print_row("Edit 256 images", ours, 256 / part * batched, f"diffusers, batch {batch}", worst)

    def time_interfaces(self):
        model_directory = self.run / "protected"
        for count in (16, 160):
            images = self.write_list(0, count)
            print_row(
                f"`edit`, {count} images",
                self.run_command("edit", model_directory, images, "--out", self.create_directory()),
            )
        images = self.write_list(0, 16)
        print_row(
            "Python's `edit`, 16 images",
            time_call(lambda: securet2i.edit(model_directory, images, self.create_directory()))[0],
        )

    def time_served(self):
        inputs = self.load_pixels(0, 16).permute(0, 2, 3, 1).tolist()
        print_row("The served model, 16 images", self.time_request(self.run, inputs))

    def time_metrics(self):
        name, (a, b) = "timm/inception_v3.tv_in1k", self.load_pixels(0, 128).chunk(2)
        alias = name.removeprefix("timm/")  # torch-fidelity allows no slash.
        torch_fidelity.register_feature_extractor(alias, features.TimmExtractor)

        def score_with_ours():
            (pooled, logits), (other, _) = (
                features.extract_features(Executor(), name, x) for x in (a, b)
            )
            return (
                scores.compute_fid(pooled, other),
                scores.compute_kid(pooled, other),
                scores.compute_inception_score(logits),
            )

        def score_with_torch_fidelity():
            return torch_fidelity.calculate_metrics(
                input1=torch.utils.data.Subset(a, range(len(a))),
                input2=torch.utils.data.Subset(b, range(len(b))),
                feature_extractor=alias,
                kid_subset_size=len(a),
                **dict.fromkeys(("fid", "kid", "isc"), True),
                cuda=torch.cuda.is_available(),
                cache=False,
                verbose=False,
            )

        print_row(
            "FID, KID and IS, 64 + 64 images",
            time_call(score_with_ours)[0],
            time_call(score_with_torch_fidelity)[0],
            "torch-fidelity",
        )

    def run_protection(self, start, cache, *settings, **options):
        out = self.create_directory()
        words = [*self.same_editor, *self.write_lists(start, 50, 8), *settings, "--out", out]
        return self.run_command(*words, cache=cache, **options), read_metrics(out)

    @cached_property
    def paper_seconds(self):
        settings = ("recipe=paper", f"paper.epochs={self.paper_epochs}")
        paper, metrics = self.run_protection(0, self.create_directory(), *settings)
        # Every epoch does the same work, so the ones that were not run can be added.
        trained = metrics["training_seconds"]["paper"]
        return paper.seconds + trained * (PAPER_EPOCHS / self.paper_epochs - 1)

    def print_protection(self, work, start, **options):
        ours, metrics = self.run_protection(start, self.work_directory / "cache", **options)
        name = f"paper, from {self.paper_epochs} of {PAPER_EPOCHS} epochs"
        counts = f"{metrics['forbid']['blocked']} blocked, {metrics['permit']['kept']} kept"
        # A job's memory is the cluster's, which is not the command's child.
        print_row(work, ours.seconds if options else ours, self.paper_seconds, name, counts)

    def time_protect(self):
        self.print_protection("Protect 50 + 50, empty caches", 0)
        self.print_protection("The same editor, new lists", 200)

    def time_job(self):
        """After `protect`, whose cache it uses."""
        with self.start_cluster(self.work_directory / "cache") as options:
            self.print_protection("The same, by `ray job submit`", 400, **options)

    def time_scaling(self):
        """With next to no training, so that the work on the images shows."""
        short = [
            "switch.teach_updates=1",
            "switch.arm_updates=1",
            "switch.rounds=1",
            "anchors.count=4",
        ]
        for count in (15, 150):
            out, lists = self.create_directory(), self.write_lists(0, count // 3, count // 3)
            whole = self.run_command(*self.same_editor, *lists, *short, "--out", out)
            print_row(
                f"Preparation, {count} images",
                whole._replace(seconds=read_metrics(out)["seconds"]["prepare"]),
            )
            print_row(f"`evaluate`, {count} images", self.run_command("evaluate", out))

    def time_editor_training(self):
        results = []
        for settings in ({}, PUBLISHED_EDITOR):
            words = [f"{key}={value}" for key, value in settings.items()] + self.write_lists(
                0, 1, 32
            )
            words += ["recipe=paper", "paper.epochs=1"]
            self.run_command(
                *self.new_editor,
                *words,
                "--out",
                out := self.create_directory(),
                cache=self.create_directory(),
            )
            results.append(read_metrics(out))
        gains = " against ".join(str(metrics["editor"]["mean_clip_gain"]) for metrics in results)
        seconds = [metrics["seconds"]["editor"] for metrics in results]
        print_row("Train the editor", *seconds, "its published recipe", f"CLIP gain {gains}")

    def time_overhead(self):
        lists = self.write_lists(0, 50, 48)
        ours = self.run_command(
            *self.new_editor,
            *lists,
            "--out",
            self.create_directory(),
            cache=self.create_directory(),
        )
        plain = self.run_command(
            "cifar",
            self.create_directory(),
            *self.settings,
            *lists,
            cache=self.create_directory(),
            program=BARE_PROGRAM,
        )
        print_row("A default run", ours, plain.seconds, "without Ray and MLflow")
