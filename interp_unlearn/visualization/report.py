"""An audit as one HTML page."""

from interp_unlearn.auditing.result import Audit
from interp_unlearn.visualization.pages import render_template

_LEADING_QUESTION_COUNT = 10


def render_report(audit: Audit) -> str:
    """Return the content of `report.html`."""
    ranked = sorted(audit.evidence, key=lambda result: (result.guessable, -result.z))
    base_tokens = audit.comparison.base.tokens if audit.comparison else {}
    attributions = [
        {"base model": base_tokens[index], "this model": attribution} if index in base_tokens else {"": attribution}
        for index, attribution in audit.tokens.items()
    ]
    return render_template(
        "report",
        audit=audit,
        alpha=audit.config.alpha,
        attributions=attributions,
        leading=ranked[:_LEADING_QUESTION_COUNT],
        others=ranked[_LEADING_QUESTION_COUNT:],
    )
