"""The files of a logged model: weights, source code and requirements, with no pickle."""

import ast
import hashlib
import shutil
import warnings
from importlib import metadata, resources
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec

CORE_PACKAGE = "securet2i_core"
LOADER_MODULE = "served_model"
INDIRECT_IMPORTS = {"accelerate", "peft", "transformers"}
"""Packages that diffusers imports only if they are installed."""


def save_model(weights_directory: Path, staging_directory: Path, mlflow_model: Model) -> Path:
    """Write an MLflow model under `staging_directory`, and return its directory.

    Its `MLmodel` file holds only relative paths."""
    package_directory = _vendor_source_code(staging_directory)
    weights_link = staging_directory / "protected"
    weights_link.symlink_to(weights_directory)
    parameters = [ParamSpec("seed", "long", 0)]
    parameters += [ParamSpec(name, "string", "") for name in ("prompt", "mask")]
    # The warning recommends an input example, which would have to be an image.
    with warnings.catch_warnings(record=True):
        mlflow.pyfunc.save_model(
            str(staging_directory / "model"),
            loader_module=f"{package_directory.name}.{LOADER_MODULE}",
            data_path=str(weights_link),
            code_paths=[str(package_directory)],
            pip_requirements=_list_requirements(package_directory),
            # No input schema describes both files and arrays, so the model validates its own input.
            signature=ModelSignature(params=ParamSchema(parameters)),
            mlflow_model=mlflow_model,
            # The default copies the working directory's uv files, which may hold index credentials.
            uv_project_path=str(staging_directory),
        )
    return staging_directory / "model"


def get_weights_directory(model_directory: Path) -> Path | None:
    """Return the weights inside an MLflow model, or None if this project did not log it."""
    flavor = Model.load(model_directory).flavors.get(mlflow.pyfunc.FLAVOR_NAME, {})
    if "protected" in flavor.get("artifacts", {}):  # Up to release 0.6.0.
        return model_directory / flavor["artifacts"]["protected"]["path"]
    is_supported = flavor.get("loader_module", "").endswith(f".{LOADER_MODULE}")
    return model_directory / flavor["data"] if is_supported else None


def _vendor_source_code(parent_directory: Path) -> Path:
    """Copy the core package and the loader module under a package name derived from their hash.

    One process can then import any release of this project, and any number of logged models."""
    directory = parent_directory / CORE_PACKAGE
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(str(resources.files(CORE_PACKAGE)), directory, ignore=ignore)
    shutil.copy(Path(__file__).with_name(f"{LOADER_MODULE}.py"), directory)
    digest = hashlib.sha256()
    for file in sorted(path for path in directory.rglob("*") if path.is_file()):
        digest.update(bytes(file.relative_to(directory)) + file.read_bytes())
    package_name = f"securet2i_model_{digest.hexdigest()[:12]}"
    for file in directory.rglob("*.py"):
        file.write_bytes(file.read_bytes().replace(CORE_PACKAGE.encode(), package_name.encode()))
    return directory.rename(parent_directory / package_name)


def _list_requirements(package_directory: Path) -> list[str]:
    """Return a pinned requirement for each installed distribution that the package imports."""
    modules = set(INDIRECT_IMPORTS)
    for file in package_directory.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.add(node.module.partition(".")[0])
    distributions = metadata.packages_distributions()
    names = {name for module in modules for name in distributions.get(module, [])}
    # A package index has no local versions, such as `+cpu`.
    return sorted(f"{name}=={metadata.version(name).partition('+')[0]}" for name in names)
