"""Renders Jinja templates, for the HTML pages and for the reproducer's script."""

import functools
from pathlib import Path

import jinja2
from markupsafe import Markup

from ttchop import text
from ttchop.report import labels, markdown


def render_template(file: Path, /, **values: object) -> bytes:
    """Renders a template, which may use those beside it. Values lose their control characters.

    They are escaped too if the template's name ends in .html.
    """
    return _environment(file.parent).get_template(file.name).render(values).encode()


@functools.cache
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(labels=labels, markdown=markdown, text=text)
    return environment


def _printable(value: object) -> object:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
