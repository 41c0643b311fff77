"""Self-contained HTML pages: templates with embedded images and plots."""

import base64
import io
from typing import Any

import jinja2
from matplotlib.figure import Figure
from torch import Tensor

from securet2i_core.data.image_io import encode_png


def render_template(template: str, **values: Any) -> str:
    """Renders a file of `runs/templates`, escaping `values`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("securet2i_core.runs"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["picture"] = _encode_image
    environment.filters["plot"] = lambda figure: _to_data_uri(encode_figure(figure))
    return environment.get_template(template).render(**values)


def encode_figure(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _encode_image(pixels: Tensor) -> str:
    return _to_data_uri(encode_png(pixels.numpy()))


def _to_data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
