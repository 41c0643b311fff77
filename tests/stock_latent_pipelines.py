"""Records what each stock pipeline's denoiser receives, with none of this project's code.

Usage: stock_latent_pipelines.py MODEL_DIRECTORY IMAGE OUTPUT_FILE"""

import sys

import diffusers
import torch
from PIL import Image
from safetensors.torch import save_file


class InputRecorded(Exception):
    """Ends a pipeline's call at its first denoising step."""


def record_input(pipeline_name, vae, input_channels, **arguments):
    """Returns the first input of a small random denoiser."""
    is_xl = "XL" in pipeline_name
    conditioning = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
    conditioning["projection_class_embeddings_input_dim"] = 20
    unet = diffusers.UNet2DConditionModel(
        sample_size=32,
        in_channels=input_channels,
        block_out_channels=(32,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=8,
        **conditioning if is_xl else {},
    )

    def stop(_module, inputs):
        raise InputRecorded(inputs[0][:1].clone())

    unet.register_forward_pre_hook(stop)
    absent = ["text_encoder_2", "tokenizer_2"] if is_xl else ["safety_checker", "feature_extractor"]
    components = dict.fromkeys(["text_encoder", "tokenizer", *absent])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = getattr(diffusers, pipeline_name)(
        vae=vae, unet=unet, scheduler=scheduler, **components
    )
    arguments |= {"prompt_embeds": torch.zeros(1, 2, 8), "guidance_scale": 1}
    arguments |= {"pooled_prompt_embeds": torch.zeros(1, 8)} if is_xl else {}
    try:
        pipeline(num_inference_steps=100, **arguments)
    except InputRecorded as recorded:
        return recorded.args[0]


if __name__ == "__main__":
    model_directory, image_file, output_file = sys.argv[1:]
    vae = diffusers.AutoencoderKL.from_pretrained(model_directory, subfolder="vae")
    image, scale = Image.open(image_file), vae.config.scaling_factor
    mask = Image.new("L", image.size)
    mask.paste(255, (16, 16, 96, 96))
    low_noise, inpainting = {"image": image, "strength": 0.01}, "StableDiffusionInpaintPipeline"
    latents = {
        "img2img": record_input("StableDiffusionImg2ImgPipeline", vae, 4, **low_noise) / scale,
        "xl": record_input("StableDiffusionXLImg2ImgPipeline", vae, 4, **low_noise) / scale,
        "inpaint4": record_input(inpainting, vae, 4, mask_image=mask, **low_noise) / scale,
        "inpaint9": record_input(inpainting, vae, 9, image=image, mask_image=mask)[:, 5:] / scale,
        "pix2pix": record_input("StableDiffusionInstructPix2PixPipeline", vae, 8, image=image)[
            :, 4:
        ],
    }
    assert not any(name.startswith(("securet2i", "ray_jobs")) for name in sys.modules)
    save_file({name: latent.contiguous() for name, latent in latents.items()}, output_file)
