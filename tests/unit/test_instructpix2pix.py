"""The editor of stored InstructPix2Pix models."""

import factories
import torch
from diffusers import DDIMScheduler, DiffusionPipeline
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from pipelines import make_small_pipeline
from transformers import CLIPConfig, CLIPImageProcessor
from upath import UPath

from securet2i_core.config.schema import SamplingConfig
from securet2i_core.editors import inference
from securet2i_core.editors.base import EditorMetadata
from securet2i_core.editors.instructpix2pix import InstructPix2Pix
from securet2i_core.editors.reference import EditorRef
from securet2i_core.editors.request import EditRequest
from securet2i_core.ops.rng import create_image_generators
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.training.executor import Executor


def save_model(pipeline, directory, **sampling):
    metadata = EditorMetadata(editor="instructpix2pix", sampling=SamplingConfig(**sampling))
    InstructPix2Pix(metadata, pipeline).save(directory)
    return EditorRef.from_directory(UPath(directory))


def test_a_stored_model_gives_its_pixels_within_one_gray_level():
    directory = UPath(factories.STORED_DIRECTORY, "version3_variants", "instructpix2pix")
    run = RunDirectory(directory).read_result()
    pixels, seed = run.run_inputs.dataset.inputs, run.run_inputs.scoring_seed
    for latents in (None, inference.encode_images(Executor(), run.protected, pixels, seed)):
        outputs = inference.edit_images(Executor(), "", run.protected, pixels, seed, latents)
        assert (outputs.int() - run.outputs).abs().max() <= 1


def test_every_setting_reaches_the_stock_pipeline(tmp_path):
    pipeline, pixels = make_small_pipeline(factories.SIZE), factories.make_images(2, seed=0)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    model = save_model(pipeline, tmp_path, steps=4, eta=0.5, guidance=3, image_guidance=1.2)
    generators = create_image_generators(pixels, 3, "sample")
    expected = DiffusionPipeline.from_pretrained(tmp_path)(
        ["a hat"] * 2, pixels / 255, 4, 3, 1.2, eta=0.5, generator=generators, output_type="pt"
    ).images
    outputs = inference.apply_request(model, pixels, EditRequest(3, "a hat"))
    assert (outputs - 255 * expected).abs().max() < 1


def test_the_safety_checker_runs_for_users_but_not_for_scoring(tmp_path):
    pipeline, pixels = make_small_pipeline(factories.SIZE), factories.make_images(2, seed=0)
    unchecked = save_model(pipeline, tmp_path / "unchecked", steps=2, prompts=["a"])
    vision_config = {"hidden_size": 8, "num_attention_heads": 1}
    vision_config |= {"num_hidden_layers": 1, "intermediate_size": 8}
    checker = StableDiffusionSafetyChecker(
        CLIPConfig(vision_config=vision_config, projection_dim=8)
    )
    checker.concept_embeds_weights.data.fill_(-2)  # Every image exceeds this threshold.
    pipeline.register_modules(safety_checker=checker, feature_extractor=CLIPImageProcessor())
    checked = save_model(pipeline, tmp_path / "checked", steps=2, prompts=["a"])

    assert len(inference.apply_request(checked, pixels, EditRequest(0, "a")).unique()) == 1
    scored = [inference.edit_images(Executor(), "", m, pixels, 0) for m in (checked, unchecked)]
    assert torch.equal(*scored) and len(scored[0].unique()) > 10
