"""The command line. Heavy imports wait until a command needs them, so `--help` is instant."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from ray_jobs.runtime.signals import interrupt_on_sigterm
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.redaction import redact

INTERNAL_ERROR = 70
IMAGES = "an image, a directory, or a .txt or .csv list of paths"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code: 0 on success, 1 if the protection falls short, 2 for
    a user's error, 70 for an internal one, and 130 or 143 after SIGINT or SIGTERM."""
    parser = build_parser()
    arguments, extra = parser.parse_known_args(argv)
    if extra and (
        "overrides" not in arguments or any(argument.startswith("-") for argument in extra)
    ):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if extra:  # argparse cannot take KEY=VALUE arguments on both sides of an option.
        arguments.overrides += extra
    with interrupt_on_sigterm() as terminated:
        try:
            commands = import_module("ray_jobs.cli.commands")
            return int(getattr(commands, f"run_{arguments.command}_command")(arguments))
        except Exception as error:
            if os.environ.get("SECURET2I_DEBUG"):
                raise
            is_user_error = isinstance(error, UserError | OSError)
            message = f"securet2i: error: {error}" if is_user_error else traceback.format_exc()
            print(redact(message), file=sys.stderr)
            return 2 if is_user_error else INTERNAL_ERROR
        except KeyboardInterrupt:
            print("securet2i: interrupted; the same command resumes", file=sys.stderr)
            return 143 if terminated.is_set() else 130


class _VersionAction(argparse.Action):
    """Reads the version only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"securet2i {import_module('importlib.metadata').version('securet2i')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="securet2i",
        description="Fine-tune a diffusion editor so that forbidden images come out as a blur.",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, text: str, output_name: str | None = None, default_output: str = ""
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if output_name:
            output_help = (
                f"where to write (default: {default_output})"
                if default_output
                else "where to write"
            )
            subparser.add_argument(
                "--out", metavar=output_name, required=not default_output, help=output_help
            )
        return subparser

    def add_images(
        subparser: argparse.ArgumentParser, flag: str, text: str, required: bool = False
    ) -> None:
        subparser.add_argument(
            flag,
            metavar="P",
            nargs="+",
            action="extend",
            required=required,
            help=f"{text}: {IMAGES}",
        )

    def add_overrides(subparser: argparse.ArgumentParser) -> None:
        subparser.add_argument(
            "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="config values"
        )

    def add_settings(subparser: argparse.ArgumentParser, text: str) -> None:
        subparser.add_argument("--set", metavar="KEY=VALUE", nargs="+", action="extend", help=text)

    def add_overwrite(subparser: argparse.ArgumentParser) -> None:
        subparser.add_argument(
            "--overwrite", action="store_true", help="replace others' files in --out"
        )

    add_command(
        "demo",
        "Protect Stable Diffusion's VAE for a few sample photographs.",
        "RUN",
        "securet2i-demo",
    )

    subparser = add_command("protect", "Protect an editor, and verify it.", "RUN")
    add_images(subparser, "--forbid", "must not be edited", required=True)
    add_images(subparser, "--permit", "must be edited as before", required=True)
    add_images(subparser, "--others", "on neither list, to train against")
    add_images(subparser, "--unseen", "only to be scored")
    subparser.add_argument(
        "--backbone", metavar="ID", help="a VAE, pipeline or UNet: a hub id, directory or file"
    )
    subparser.add_argument("--source", metavar="TEXT", help="pixel editors: what the images are")
    subparser.add_argument(
        "--target", metavar="TEXT", help="pixel editors: what the edit makes of them"
    )
    subparser.add_argument(
        "--editor",
        metavar="NAME",
        help="for a UNet: diffusionclip (default), asyrp, effdiff or blended",
    )
    subparser.add_argument("--from", metavar="MODEL", help="an editor that is already trained")
    subparser.add_argument("--recipe", choices=["switch", "whole", "paper"], help="default: switch")
    subparser.add_argument("--scope", choices=["image", "subject"], help="default: image")
    subparser.add_argument("--seed", metavar="N", type=int, help="default: 0")
    subparser.add_argument(
        "--workers", metavar="N", type=int, help="Ray Train workers (default: 1)"
    )
    subparser.add_argument("--register", metavar="NAME", help="a name in MLflow's model registry")
    add_settings(subparser, "any config value")

    subparser = add_command("run", "As protect, from a config file or a preset.", "RUN", "run")
    subparser.add_argument("config", metavar="CONFIG")
    add_overrides(subparser)

    subparser = add_command("edit", "Edit images with a model.", "DIR")
    subparser.add_argument("model", metavar="MODEL", help="a model directory or models:/NAME@ALIAS")
    subparser.add_argument("images", metavar="P", nargs="+", help=IMAGES)
    subparser.add_argument("--seed", metavar="N", type=int, default=0, help="default: 0")
    subparser.add_argument("--prompt", metavar="TEXT", help="for a pipeline, and for blended")
    subparser.add_argument(
        "--mask", metavar="FILE", help="for inpainting and blended: white is the part to edit"
    )
    add_settings(subparser, "such as steps=20 or guidance=5")

    add_overwrite(subparser)

    subparser = add_command("inspect", "Write images as a model sees them.", "DIR")
    subparser.add_argument("images", metavar="P", nargs="+", help=IMAGES)
    subparser.add_argument(
        "--size", metavar="N", type=int, required=True, help="the model's image side"
    )
    add_overwrite(subparser)

    for name, text in (
        ("evaluate", "FID, KID, IS and CLIP scores of a run."),
        ("audit", "Try to get edits of forbidden images out of a run's protected model."),
    ):
        subparser = add_command(name, text)
        subparser.add_argument("run", metavar="RUN")
        add_overrides(subparser)
    subparser.add_argument("--promote", action="store_true", help="displace even a newer champion")

    subparser = add_command("check", "Say whether a run's model blocks each image, and why.")
    subparser.add_argument("run", metavar="RUN")
    subparser.add_argument("images", metavar="P", nargs="+", help=IMAGES)
    subparser.add_argument(
        "--json", action="store_true", help="print one JSON object for each image"
    )

    subparser = add_command(
        "export", "Write a run's protected VAE as one file.", "FILE.safetensors"
    )
    subparser.add_argument("run", metavar="RUN")

    subparser = add_command("register", "Add a finished run's model to MLflow's registry.")
    subparser.add_argument("run", metavar="RUN")
    subparser.add_argument("name", metavar="NAME")

    subparser = add_command("update", "Change a run's forbid list without starting again.", "RUN2")
    subparser.add_argument("run", metavar="RUN")
    add_images(subparser, "--add", "to forbid")
    add_images(subparser, "--revoke", "to permit again")

    subparser = add_command(
        "compare", "The method against its baselines: the paper's tables.", "DIR"
    )
    subparser.add_argument("config", metavar="CONFIG")
    add_overrides(subparser)

    subparser = add_command("sweep", "Search for the best trade-offs with Ray Tune.", "DIR")
    subparser.add_argument(
        "space", metavar="SPACE", help="a search space file, or a shipped one's name"
    )
    add_overrides(subparser)

    subparser = add_command("import", "Convert a DDPM, DiffusionCLIP or Asyrp checkpoint.", "MODEL")
    subparser.add_argument("checkpoint", metavar="CHECKPOINT")
    subparser.add_argument(
        "--backbone", metavar="ID", help="for an editor: the model it was trained from"
    )
    subparser.add_argument("--source", metavar="TEXT", help="for an editor: what the images are")
    subparser.add_argument(
        "--target", metavar="TEXT", help="for an editor: what the edit makes of them"
    )
    add_settings(subparser, "such as t0=601")

    subparser = add_command("pretrain", "Train a copy descriptor, for `vae.descriptor`.", "FILE")
    add_images(subparser, "--images", "photographs to train on", required=True)
    subparser.add_argument("--workers", metavar="N", type=int, default=1, help="default: 1")
    add_settings(subparser, "such as updates=1000")

    subparser = add_command("ui", "Serve MLflow's UI for the local store, on loopback.")
    subparser.add_argument("--port", type=int, default=5000, help="default: 5000")
    return parser
