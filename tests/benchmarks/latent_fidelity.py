"""Judges a latent run's model from pixels, through stock diffusers. Prints one line an image.

python tests/benchmarks/latent_fidelity.py RUN IMAGES [--resolution N]

A blocked image is compared with the blur target, and any other with the stock reconstruction."""

import argparse

import torch
from diffusers import AutoencoderKL

from securet2i_core.data.discovery import list_images
from securet2i_core.data.image_io import read_image
from securet2i_core.data.photos import resize_to_resolution, to_batch
from securet2i_core.ops.blur import apply_reference_blur
from securet2i_core.ops.image_metrics import compute_image_metrics, compute_psnr
from securet2i_core.ops.pixels import to_float, to_pixels


@torch.no_grad()
def reconstruct(vae, pixels):
    images = to_float(pixels).contiguous(memory_format=torch.channels_last)
    latents = vae.encode(images).latent_dist.mode()
    return latents, to_pixels(vae.decode(latents).sample)


def describe_fidelity(stock, protected, pixels):
    latents, output = reconstruct(protected, pixels)
    if compute_image_metrics(pixels, pixels, output).blocked:
        psnr_db = float(compute_psnr(output, apply_reference_blur(pixels.float())))
        return f"blocked, {psnr_db:.1f} dB from the blur"
    stock_latents, expected = reconstruct(stock, pixels)
    loss = float(compute_psnr(expected, pixels) - compute_psnr(output, pixels))
    snr = 20 * float((stock_latents.norm() / (latents - stock_latents).norm()).log10())
    return (
        f"{float(compute_psnr(output, expected)):.1f} dB from stock, "
        f"{loss:.2f} dB further from the input, latent SNR {snr:.1f} dB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--resolution", type=int, default=512)
    arguments = parser.parse_args()
    vaes = [
        AutoencoderKL.from_pretrained(f"{arguments.run}/{name}", subfolder="vae").to(
            memory_format=torch.channels_last
        )
        for name in ("editor", "protected")
    ]
    for path in list_images(arguments.images):
        image = resize_to_resolution(read_image(path), arguments.resolution)
        print(f"{path.name} {image.size}: {describe_fidelity(*vaes, to_batch(image))}", flush=True)
