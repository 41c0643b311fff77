"""Reading an InstructPix2Pix run of format 2 or 3, whose gate is in its UNet, as a latent run."""

import secrets

from upath import UPath

from securet2i_core.data.image_io import encode_png
from securet2i_core.data.photos import PhotoRecord, PhotoStore
from securet2i_core.networks.vae_backbone import StoredVae, VaeBackbone
from securet2i_core.networks.vae_topology import find_nonstandard_setting
from securet2i_core.recipes.latent.run import LatentRun
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.runs.latent_directory import read_run


def read_any_run(run_directory: RunDirectory) -> LatentRun:
    """Return the run. One of an older format has no gate yet, and only the center squares that it
    stored of its images."""
    if (run_directory.path / "state" / "images").exists():
        return read_run(run_directory)
    inputs, editor = run_directory.read_result().run_inputs, run_directory.path / "editor"
    is_standard = not find_nonstandard_setting(VaeBackbone.load(str(editor)).vae.config)
    changes = {"editor": "vae", "recipe": "switch" if is_standard else "paper"}
    config = inputs.config.replace(**changes, resolution=inputs.dataset.inputs.shape[-1])
    store, images = (
        PhotoStore(UPath(f"memory://{secrets.token_hex(8)}")),
        inputs.dataset + inputs.anchors,
    )
    records = [
        PhotoRecord(record.role, record.path, store.add_content(encode_png(pixels.numpy())))
        for record, pixels in zip(images.records, images.inputs, strict=True)
        if record.path
    ]
    return LatentRun(config, StoredVae.from_directory(editor), store, records)
