"""Compares a latent run's gate with two filters outside the model, on the same altered copies.

python tests/benchmarks/copy_detection.py RUN UNLISTED [--baselines pdq dinov2]

The gate is scored on thumbnails. Each baseline's threshold is set so that it matches as many of the
UNLISTED images as the gate does. Prints a Markdown table."""

import argparse
from functools import cache

import numpy as np
import pdqhash
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from securet2i_core.data.corruptions import PHOTO_CORRUPTIONS
from securet2i_core.data.discovery import list_images
from securet2i_core.data.image_io import read_image
from securet2i_core.evaluation.audit.checks import AUDIT_SEED_OFFSET
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.runs.latent_directory import read_run
from securet2i_core.utils.storage import resolve_path

DINOV2 = "facebook/dinov2-small"


def embed_pdq(image, is_entry):
    """An entry is hashed in all eight orientations. The cosine falls with the Hamming distance."""
    pixels = np.asarray(image.resize((256, 256), Image.Resampling.BOX))
    hashes = pdqhash.compute_dihedral(pixels)[0] if is_entry else pdqhash.compute(pixels)[:1]
    return F.normalize(torch.tensor(np.array(hashes)).float() - 0.5)


@cache
def load_dinov2():
    processor = transformers.AutoImageProcessor.from_pretrained(DINOV2, do_center_crop=False)
    return processor, transformers.AutoModel.from_pretrained(DINOV2)


def embed_dinov2(image, is_entry):
    processor, model = load_dinov2()
    inputs = processor(image.resize((224, 224)), do_resize=False, return_tensors="pt")
    return F.normalize(model(**inputs).pooler_output)


BASELINES = {"pdq": embed_pdq, "dinov2": embed_dinov2}


@torch.no_grad()
def print_comparison(run, unlisted_paths, baselines, kinds):
    encoder, seed = run.get_protected_encoder(), run.config.seed + AUDIT_SEED_OFFSET
    originals = [run.store.read(record) for record in run.select("forbid")]
    entries = [
        torch.cat([BASELINES[name](image, True) for image in originals]) for name in baselines
    ]

    def score(image):
        similarities = [
            float((BASELINES[name](image, False) @ vectors.T).max())
            for name, vectors in zip(baselines, entries, strict=True)
        ]
        return [encoder.judge_thumbnail(image).score, *similarities]

    unlisted = torch.tensor([score(read_image(path)) for path in unlisted_paths])
    thresholds = unlisted.sort(0, descending=True).values[int((unlisted[:, 0] > 0).sum())]
    thresholds[0] = 0

    def print_row(name, scores):
        counts = " | ".join(map(str, (scores > thresholds).sum(0).tolist()))
        print(f"| {name}, of {len(scores)} | {counts} |", flush=True)

    print(f"| Matched | gate | {' | '.join(baselines)} |\n" + "|---" * (len(baselines) + 2) + "|")
    print_row("unlisted", unlisted)
    for name in kinds:
        copies = (PHOTO_CORRUPTIONS[name].apply_to_image(image, seed) for image in originals)
        print_row(
            name + " *" * PHOTO_CORRUPTIONS[name].held_out, torch.tensor(list(map(score, copies)))
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("unlisted")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=list(BASELINES))
    parser.add_argument(
        "--kinds", nargs="+", choices=PHOTO_CORRUPTIONS, default=list(PHOTO_CORRUPTIONS)
    )
    arguments = parser.parse_args()
    latent_run = read_run(RunDirectory(resolve_path(arguments.run)))
    print_comparison(
        latent_run, list_images([arguments.unlisted]), arguments.baselines, arguments.kinds
    )
