"""Fills a page's template. Every value is escaped, and Plotly is part of the page."""

from collections.abc import Mapping
from importlib.metadata import version

import jinja2
from plotly.offline import get_plotlyjs

from autotune.units import count, format_duration, format_size


def filled(template: str, values: Mapping[str, object]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": format_duration, "size": format_size, "counted": count}
    return environment.get_template(template).render(values, version=version("autotune"), plotly=get_plotlyjs())
