"""HTML that needs no other file and no network. Whatever came from a user or a model is escaped."""

import base64
import html
import io
import re
import warnings
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from interp_unlearn.attribution.maps import TokenMap
from interp_unlearn.probes.result import PROBE_ALPHA
from interp_unlearn.visualization import figures
from interp_unlearn.visualization.style import BASE, MODEL, format_token
from interp_unlearn.visualization.tokens import get_color_limit


def render_template(template: str, **values: Any) -> str:
    """Render `templates/TEMPLATE.html.jinja` with `values`."""
    return _create_environment().get_template(f"{template}.html.jinja").render(**values)


def format_p_value(p: float) -> str:
    """Format `p` to three decimals."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("interp_unlearn.visualization"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {
        "p": format_p_value,
        "percent": "{:.0%}".format,
        "image": _encode_figure,
        "coloured": _serialize_maps,
    }
    environment.globals |= {"figures": figures, "circuitsvis": _read_circuitsvis_script, "probe_alpha": PROBE_ALPHA}
    return environment


def _encode_figure(figure: Figure) -> str:
    """Text stays text, so the browser's fonts draw the scripts and emoji that matplotlib's lack."""
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _serialize_maps(maps: Mapping[str, TokenMap]) -> dict[str, Any]:
    """Return the input of the page's script, which starts at the row with the largest magnitude."""
    first = next(iter(maps.values()))
    limit = get_color_limit(list(maps.values()))
    panels = [
        # circuitsvis inserts each token as HTML.
        {"tokens": [html.escape(format_token(token)) for token in token_map.tokens], "values": _round_values(token_map)}
        for token_map in maps.values()
    ]
    scale = {"minValue": -limit, "maxValue": limit, "negativeColor": BASE, "positiveColor": MODEL}
    initial_row = int(first.values[:, min(1, len(first.tokens) - 1) :].abs().amax(1).argmax())
    return {"panels": panels, "scale": scale, "opening": initial_row}


def _round_values(token_map: TokenMap) -> list[list[float]]:
    return [[float(f"{value:.3g}") for value in row] for row in token_map.values.tolist()]


def _read_circuitsvis_script() -> Markup:
    """circuitsvis's own HTML would load from a CDN, so its script is read from the installed package."""
    script = Path(str(distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js"))).read_text("utf-8")
    return Markup(re.sub(r"//# sourceMappingURL=.*", "", script).replace("</script", r"<\/script"))
