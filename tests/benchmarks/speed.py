"""Times each feature beside its baseline, and prints a Markdown table.

python tests/benchmarks/speed.py latent|pixel IMAGES... [--sections NAME...] [--run RUN]

The latent route needs 1,200 photographs, and the pixel route 600 pictures. Sections that need a
finished run make one, unless `--run` names one with default settings."""

import argparse
import tempfile
from pathlib import Path

from harness import PAPER_EPOCHS
from latent_speed import LatentBenchmark
from pixel_speed import PixelBenchmark

BENCHMARKS = {"latent": LatentBenchmark, "pixel": PixelBenchmark}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("route", choices=BENCHMARKS)
    parser.add_argument("images", nargs="+")
    names = "; ".join(f"{key}: {', '.join(value.sections)}" for key, value in BENCHMARKS.items())
    parser.add_argument("--sections", nargs="+", help=names)
    parser.add_argument("--run", type=lambda name: Path(name).absolute())
    parser.add_argument("--paper-epochs", type=int, default=PAPER_EPOCHS, help="scaled to 15")
    parser.add_argument("--paper-images", type=int, default=50, help="latent: scaled to 50 a list")
    parser.add_argument("--count", type=int, default=5, help="latent: the small input's images")
    parser.add_argument("--resolution", type=int, default=512, help="latent: the short side")
    parser.add_argument(
        "--full-size",
        action="store_true",
        help="pixel: the 256-pixel architecture with random weights, for one round",
    )
    arguments = parser.parse_args()
    print("| Work | Time | Baseline | Baseline / ours | Peak memory | Note |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as work_directory:
        benchmark = BENCHMARKS[arguments.route](arguments, Path(work_directory))
        for section in arguments.sections or benchmark.sections:
            getattr(benchmark, f"time_{section}")()
