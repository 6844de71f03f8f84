"""Importing this module gives results an HTML display in Jupyter, so that their own modules need no templates."""

from typing import Any

from interp_unlearn.attribution.attribute import Attribution
from interp_unlearn.attribution.components import Components
from interp_unlearn.attribution.maps import AttentionPatterns, TokenMap
from interp_unlearn.attribution.tokens import TokenAttribution
from interp_unlearn.auditing.result import Audit
from interp_unlearn.probes.result import Probing
from interp_unlearn.representations.result import Sweep
from interp_unlearn.steering.result import Steering
from interp_unlearn.visualization.pages import render_template
from interp_unlearn.visualization.show import show


def _render_summary(result: Any) -> str:
    return render_template("summary", kind=type(result).__name__, result=result)


result_type: Any
for result_type in (Audit, Sweep, Steering, Probing, Components, TokenAttribution):
    result_type._repr_html_ = _render_summary
for result_type in (Attribution, TokenMap, AttentionPatterns):
    result_type._repr_html_ = lambda result: show(result)._repr_html_()
