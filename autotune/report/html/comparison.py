"""Two studies as one HTML page."""

from autotune.report.comparison import Comparison
from autotune.report.html.figures import both_fronts
from autotune.report.html.template import filled


def comparison_page(comparison: Comparison) -> str:
    fronts = both_fronts(dict(zip(comparison.names, comparison.studies, strict=True)))
    return filled("comparison.html", {"comparison": comparison, "fronts": fronts})
