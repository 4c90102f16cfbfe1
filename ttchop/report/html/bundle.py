"""Bundles a template with its styles and scripts into one page that loads nothing."""

import base64
import hashlib
from pathlib import Path

from markupsafe import Markup

from ttchop.report.templating import render_template

_FOLDER = Path(__file__).with_name("templates")


def render_page(name: str, assets: list[str], /, **values: object) -> bytes:
    """Renders a page that extends base.html, with the .css and .js files of `assets` inside it.

    The page's content security policy lets no other script run and nothing load.
    """
    theme = _read("theme.js")
    script = '"use strict";\n' + "".join(_read(one) for one in assets if one.endswith(".js"))
    style = "".join(_read(one) for one in ["base.css", *assets] if one.endswith(".css"))
    hashes = (base64.b64encode(hashlib.sha256(one.encode()).digest()).decode() for one in (theme, script))
    allowed = " ".join(f"'sha256-{one}'" for one in hashes)
    return render_template(
        _FOLDER / name,
        policy=f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {allowed}",
        style=Markup(style),
        theme=Markup(theme),
        script=Markup(script),
        **values,
    )


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")
