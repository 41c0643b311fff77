"""The two routes to a protected editor, behind one interface: through a pixel editor's UNet, or
through a latent editor's VAE. Only this module decides which one a config, run or model takes.

A route is imported when it is chosen, so that `edit` starts quickly."""

from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.editors.base import METADATA_FILE
from securet2i_core.routes.base import ImageEditor, ModelRoute, RunRoute
from securet2i_core.utils import storage


def get_config_route(config: Config) -> RunRoute:
    """Return the route that protects the config's backbone, or the model that `from` names."""
    from securet2i_core.networks.vae_backbone import is_vae_backbone

    if "editor" in config.model_fields_set:
        return _get_run_route(config.editor in ("vae", "instructpix2pix"))
    return _get_run_route(is_vae_backbone(config.backbone or config.from_model or ""))


def get_run_route(run_directory: UPath) -> RunRoute:
    """Return the route that reads a finished run."""
    return _get_run_route(_read_editor_name(run_directory / "editor") == "vae")


def get_update_route(run_directory: UPath) -> RunRoute:
    """As `get_run_route`, but an InstructPix2Pix run of format 2 or 3 moves to the latent route."""
    return _get_run_route(_read_editor_name(run_directory / "editor") in ("vae", "instructpix2pix"))


def get_model_route(model_directory: UPath) -> ModelRoute:
    """Return the route that edits with a model."""
    from securet2i_core.editors import file_editing, latent

    return latent if _read_editor_name(model_directory) == "vae" else file_editing


def load_image_editor(model_directory: UPath) -> ImageEditor:
    """Load a model of either route."""
    return get_model_route(model_directory).load_image_editor(model_directory)


def _get_run_route(is_latent: bool) -> RunRoute:
    if is_latent:
        from securet2i_core.routes import latent

        return latent
    from securet2i_core.routes import pixel

    return pixel


def _read_editor_name(model_directory: UPath) -> str | None:
    """The pixel route explains a directory that is not a model's."""
    file = model_directory / METADATA_FILE
    return storage.read_record(file).get("editor") if file.is_file() else None
