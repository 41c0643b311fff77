"""Photographs that come with the project's dependencies, for the demo and for fitting a VAE."""

from importlib import metadata

from upath import UPath

_FILES = {
    "scikit-image": (
        "skimage/data",
        "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png grass.png "
        "gravel.png coins.png ihc.png hubble_deep_field.jpg page.png",
    ),
    "scikit-learn": ("sklearn/datasets/images", "china.jpg flower.jpg"),
    "matplotlib": ("matplotlib/mpl-data/sample_data", "grace_hopper.jpg"),
}


def list_bundled_photos() -> dict[str, UPath]:
    """Return each photograph's path by its stem, such as `coffee`."""
    paths = [
        UPath(str(metadata.distribution(distribution).locate_file(f"{directory}/{name}")))
        for distribution, (directory, names) in _FILES.items()
        for name in names.split()
    ]
    return {path.stem: path for path in paths}
