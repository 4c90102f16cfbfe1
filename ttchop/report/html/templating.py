"""The templates beside this file."""

import base64
import functools
import hashlib
from pathlib import Path

import jinja2
from markupsafe import Markup

from ttchop import text
from ttchop.report import labels, markdown

_FOLDER = Path(__file__).with_name("templates")


def _printable(value: object) -> object:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(labels=labels, markdown=markdown, text=text)
    return environment


def render(name: str, /, **values: object) -> bytes:
    return _environment().get_template(name).render(values).encode()


def render_page(name: str, assets: list[str], /, **values: object) -> bytes:
    """A page that extends base.html, with the .css and .js files among `assets` inside it.

    Its policy lets no other script run and nothing load.
    """
    theme = _read("theme.js")
    script = '"use strict";\n' + "".join(_read(one) for one in assets if one.endswith(".js"))
    style = "".join(_read(one) for one in ["base.css", *assets] if one.endswith(".css"))
    hashes = (base64.b64encode(hashlib.sha256(one.encode()).digest()).decode() for one in (theme, script))
    allowed = " ".join(f"'sha256-{one}'" for one in hashes)
    return render(
        name,
        policy=f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {allowed}",
        style=Markup(style),
        theme=Markup(theme),
        script=Markup(script),
        **values,
    )


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")
