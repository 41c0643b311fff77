"""Logged models, through `mlflow.pyfunc` and `mlflow models serve`."""

import base64
import io
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import factories
import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from diffusers import AutoencoderKL
from helpers import find_free_port, run_in_background
from mlflow.exceptions import MlflowException
from PIL import Image
from upath import UPath

import securet2i
from ray_jobs.tracking import registry
from ray_jobs.tracking.tracker import track_run
from securet2i_core.editors.latent import LatentMetadata

STORED = Path(__file__).parents[1] / "stored"
PIXEL_MODEL = STORED / "version3" / "protected"
VARIANTS = STORED / "version3_variants"


def log_model(directory):
    with track_run("protect") as tracker:
        return registry.log_model(tracker, UPath(directory))


def make_image(width, height, seed=0):
    pixels = factories.make_images(1, seed, size=32)[0].permute(1, 2, 0).numpy()
    return Image.fromarray(pixels).resize((width, height))


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return base64.b64encode(buffer.getvalue()).decode()


def decode_png(text):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]))


def edit_file(model_directory, encoded_image, directory, **options):
    """Return the pixels that the `edit` command writes for the same file."""
    (directory / "input.png").write_bytes(base64.b64decode(encoded_image))
    (file,) = securet2i.edit(model_directory, directory / "input.png", directory / "out", **options)
    return np.asarray(Image.open(file))


@contextmanager
def serve_model(uri):
    """Yield a function that posts a JSON body to the model's server."""
    port = find_free_port()
    options = ["-m", uri, "--env-manager", "local", "-h", "127.0.0.1", "-p", port]
    url = f"http://127.0.0.1:{port}/invocations"
    with run_in_background(sys.executable, "-m", "mlflow", "models", "serve", *options, port=port):
        yield lambda body: requests.post(url, json=body, timeout=120)


@pytest.fixture(scope="module")
def pixel_model_uri():
    return log_model(PIXEL_MODEL)


@pytest.fixture(scope="module")
def pixel_model(pixel_model_uri):
    return mlflow.pyfunc.load_model(pixel_model_uri)


@pytest.fixture
def old_model_directory(tmp_path):
    with zipfile.ZipFile(VARIANTS / "logged_model.zip") as archive:
        archive.extractall(tmp_path / "old")
    return tmp_path / "old"


def test_a_rotated_jpeg_of_any_size_gives_the_pixels_of_edit(pixel_model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotated by 90 degrees.
    image = encode_image(make_image(301, 177), "JPEG", exif=exif)
    expected = edit_file(PIXEL_MODEL, image, tmp_path)
    for model_input in (
        [image],
        [base64.b64decode(image)],
        [{"image": f"data:image/jpeg;base64,{image}", "prompt": None}],
        {"image": image},
        {"image": [image], "seed": 0},
        pd.DataFrame({"image": [image], "mask": [np.nan]}),
    ):
        (output,) = pixel_model.predict(model_input)
        assert np.array_equal(decode_png(output), expected)


def test_an_array_gives_an_array(pixel_model, tmp_path):
    image = make_image(16, 16)
    outputs = pixel_model.predict(np.asarray(image)[None], params={"seed": 3})
    assert outputs.dtype == np.uint8
    assert np.array_equal(outputs[0], edit_file(PIXEL_MODEL, encode_image(image), tmp_path, seed=3))


def test_a_mask_is_a_file_or_a_fourth_channel(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)  # The model's `clip_model` is a relative path.
    directory = VARIANTS / "blended" / "protected"
    model = mlflow.pyfunc.load_model(log_model(directory))
    image, mask = make_image(16, 16), Image.new("L", (16, 16))
    mask.paste(255, (0, 0, 8, 8))
    mask.save(tmp_path / "mask.png")
    options = {"prompt": "fire", "seed": 2}
    expected = edit_file(
        directory, encode_image(image), tmp_path, mask=tmp_path / "mask.png", **options
    )
    (output,) = model.predict([{"image": encode_image(image), "mask": encode_image(mask)}], options)
    assert np.array_equal(decode_png(output), expected)
    assert np.array_equal(model.predict(np.dstack([image, mask])[None], options)[0], expected)


def test_a_latent_model_keeps_the_aspect_ratio(tmp_path):
    directory = tmp_path / "model"
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4}
    blocks |= {"up_block_types": ["UpDecoderBlock2D"] * 4, "block_out_channels": [32] * 4}
    AutoencoderKL(**blocks).save_pretrained(directory / "vae")
    LatentMetadata(resolution=64, sampling={}, protected=True).write(UPath(directory))
    image = encode_image(make_image(300, 150))
    (output,) = mlflow.pyfunc.load_model(log_model(directory)).predict([image])
    assert decode_png(output).shape == (64, 128, 3)
    assert np.array_equal(decode_png(output), edit_file(directory, image, tmp_path))


VALID_IMAGE = encode_image(Image.linear_gradient("L"))


@pytest.mark.parametrize(
    ("model_input", "message"),
    [
        ([], "at least one image"),
        (["/photos/a.png"], "image 0: expected an image file in base64"),
        ([VALID_IMAGE, base64.b64encode(b"text").decode()], "image 1: not an image"),
        ([VALID_IMAGE[:200]], "image 0: cannot be read"),
        ([{"imgae": VALID_IMAGE}], "imgae: unknown key"),
        ([{"image": VALID_IMAGE, "seed": 2**64}], "seed: "),
        ([{"image": VALID_IMAGE, "prompt": "a cat"}], "prompt: "),
        ([{"image": VALID_IMAGE, "mask": "?"}], "mask: expected an image file"),
        ({"image": [VALID_IMAGE], "seed": [1, 2]}, "same length"),
        (np.zeros((16, 16, 3), np.uint8), r"got \(16, 16, 3\)"),
        (np.full((1, 16, 16, 3), 0.5), "integers from 0 to 255"),
        (np.full((1, 16, 16, 3), 256), "integers from 0 to 255"),
    ],
    ids=lambda value: value if isinstance(value, str) else "input",
)
def test_invalid_input_is_a_400_that_names_the_cause(pixel_model, model_input, message):
    with pytest.raises(MlflowException, match=message) as raised:
        pixel_model.predict(model_input)
    assert raised.value.get_http_status_code() == 400


def test_a_logged_model_is_self_contained(pixel_model_uri, tmp_path):
    directory = Path(mlflow.artifacts.download_artifacts(pixel_model_uri, dst_path=str(tmp_path)))
    (package,) = (directory / "code").iterdir()
    assert package.name != "securet2i_core"
    assert not any("securet2i_core" in file.read_text() for file in package.rglob("*.py"))
    assert str(STORED.parents[1]) not in (directory / "MLmodel").read_text()
    assert not list(directory.rglob("*.pkl"))
    lines = (directory / "requirements.txt").read_text().lower().replace("_", "-").split()
    names = {line.partition("==")[0] for line in lines}
    assert {"mlflow", "torch", "diffusers", "pillow", "pillow-heif", "ruamel.yaml"} <= names
    assert not names & {"ray", "securet2i"}


@pytest.mark.slow
def test_concurrent_requests_match_sequential_ones():
    image = encode_image(make_image(48, 40))
    bodies = [
        {"inputs": [{"image": image, "prompt": letter * 3}]} for letter in "abcdefghijklmnopqrst"
    ]
    with serve_model(log_model(VARIANTS / "instructpix2pix" / "protected")) as post:

        def predict(body):
            return post(body).json()["predictions"][0]

        with ThreadPoolExecutor(len(bodies)) as pool:
            concurrent = list(pool.map(predict, bodies))
        assert concurrent == list(map(predict, bodies)) and len(set(concurrent)) == 20

        assert predict({"inputs": [image], "params": {"prompt": "aaa"}}) == concurrent[0]
        assert predict({"dataframe_records": bodies[0]["inputs"]}) == concurrent[0]
        assert predict({"instances": bodies[0]["inputs"]}) == concurrent[0]
        pixels = np.asarray(make_image(16, 16))[None].tolist()
        assert np.shape(predict({"inputs": pixels, "params": {"prompt": "a"}})) == (16, 16, 3)
        response = post({"inputs": [image]})
        assert response.status_code == 400 and "prompt: " in response.json()["message"]


@pytest.mark.slow
def test_a_model_of_release_0_6_serves_and_loads_beside_a_new_one(
    old_model_directory, pixel_model, pixel_model_uri
):
    pixels = np.asarray(make_image(16, 16))[None]
    with serve_model(old_model_directory) as post:
        outputs = np.array(post({"inputs": pixels.tolist()}).json()["predictions"])
    assert np.abs(outputs - pixel_model.predict(pixels)).mean() < 2

    code = f"""
import securet2i, mlflow, numpy
for uri in {(str(old_model_directory), pixel_model_uri)}:
    print(mlflow.pyfunc.load_model(uri).predict(numpy.zeros((1, 16, 16, 3), "uint8")).shape)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.splitlines() == ["(1, 16, 16, 3)"] * 2
