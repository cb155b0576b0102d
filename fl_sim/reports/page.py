"""A self-contained HTML page of tables and pictures. All text in it is escaped."""

import base64
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import jinja2
import numpy as np
from PIL import Image

from fl_sim.io.files import replacing, write_text
from fl_sim.protocol.shared_folder import PLOTS
from fl_sim.reports.table_formats import Table

# The template is a string because Flower's app bundle drops .html files.
_TEMPLATE = """\
{% macro text(words) %}
{% if words.address is defined %}<a href="{{ words.address | urlencode }}">{{ words }}</a>
{%- elif words.is_bold is defined %}<strong>{{ words }}</strong>
{%- else %}{{ words }}{% endif %}
{% endmacro %}
{% macro table(part) %}
<div class="wide{{ " many" if part.header | length > 6 else "" }}"><table>
<tr>{% for cell in part.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in part.rows %}<tr>{% for cell in row %}
<td{% if cell | length > 26 %} class="long"{% endif %}>
{{- text(cell) }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
{% for note in part.notes %}<p class="note">{{ note }}</p>{% endfor %}
{% endmacro %}
<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,"><title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
h3 { font-size: 1rem; margin: 1rem 0 0 }
ul { margin-top: .3rem }
summary { font-weight: 600; margin: 1.2rem 0 .5rem; cursor: pointer }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #e3e7ec }
.many { font-size: .82rem }
.many th, .many td { padding-right: 0 }
td:not(.long) { white-space: nowrap }
th { vertical-align: bottom; border-bottom-color: #8b95a3 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
img { max-width: 100% }
.warning { background: #fff4e0; border-left: 4px solid #c76b00; padding: .4rem .8rem }
.verdict { font-size: 1.08rem; background: #eef4fb; margin: 0; padding: .45rem .9rem }
.verdict:first-of-type { font-weight: 600 }
.overview { margin-top: 1rem }
nav { display: flex; flex-wrap: wrap; gap: .1rem 1.1rem; font-size: .9rem; margin-top: 1rem }
a { color: #1f5aa6 }
h2 ~ details:not([id]) summary { font-weight: 400; margin: .3rem 0 }
.note { color: #566070; font-size: .9rem }
.samples { display: flex; flex-wrap: wrap; gap: .8rem 1.5rem }
figure { margin: 0 }
.fixed { font-size: .8rem; white-space: pre-line }
.fixed img { width: 100% }
figure img { display: block; image-rendering: pixelated }
</style></head><body>
<h1>{{ title }}</h1>
{% for line in verdict %}<p class="verdict">{{ line }}</p>
{% endfor %}
{% if overview and overview.rows %}<div class="overview">{{ table(overview) }}</div>{% endif %}
{% for line in warnings %}<p class="warning"><strong>Warning:</strong> {{ line }}</p>
{% endfor %}
{% for line in lead %}<p>{{ text(line) }}</p>
{% endfor %}
{% if parts | length > 3 %}<nav>{% for anchor, part in parts.items() %}
<a href="#{{ anchor }}">{{ part.title }}</a> {% endfor %}</nav>{% endif %}
{% for anchor, part in parts.items() %}
{% if part.folded is defined %}
<h2 id="{{ anchor }}">{{ part.title }}</h2>
{% for name, tables in part.folded.items() %}<details><summary>{{ name }}</summary>
{% for one in tables %}{{ table(one) }}{% endfor %}</details>
{% endfor %}
{% elif part.sections is defined %}
<h2 id="{{ anchor }}">{{ part.title }}</h2>
{% for heading, lines in part.sections.items() %}
{% if heading %}<h3>{{ heading }}</h3>
<ul>{% for line in lines %}<li>{{ line }}</li>{% endfor %}</ul>
{% else %}{% for line in lines %}<p>{{ line }}</p>{% endfor %}{% endif %}
{% endfor %}
{% elif part.header is defined and part.rows | length > 40 %}
<details id="{{ anchor }}"><summary>{{ part.title }} ({{ part.rows | length }} rows)</summary>
{{ table(part) }}</details>
{% else %}
<h2 id="{{ anchor }}">{{ part.title }}</h2>
{% if part.header is defined %}{{ table(part) }}
{% elif part.picture is defined %}
<img alt="{{ part.title }}" src="{{ png_url(part.picture.files().png) }}">
<p class="note">{{ part.note }}
<a href="{{ plots }}/{{ anchor }}.pdf">PDF</a> <a href="{{ plots }}/{{ anchor }}.svg">SVG</a></p>
{% else %}<div class="samples">{% for caption, address in part.pictures %}
<figure{% if part.width %} class="fixed" style="width: {{ part.width }}px"{% endif %}><img
alt="" src="{{ address }}"><figcaption>{{ caption }}</figcaption></figure>
{% endfor %}</div>
<p class="note">{{ part.note }}</p>
{% endif %}
{% endif %}
{% endfor %}
</body></html>
"""


@dataclass
class Picture:
    """A figure, which may still be rendering in the background."""

    files: Callable[[], dict[str, bytes]] = dict
    """A function that waits for the png, pdf and svg files, and returns them by suffix."""


class Link(str):
    """Text that a page links to a file, by its path from the page. Elsewhere it is plain."""

    address: str

    def __new__(cls, text: str, address: str) -> Self:
        link = super().__new__(cls, text)
        link.address = address
        return link


@dataclass(frozen=True)
class Plot:
    title: str
    picture: Picture
    note: str = ""


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: list[tuple[str, str]]
    """Each picture's caption and data URL."""
    note: str = ""
    width: int | None = None
    """The width in pixels at which the pictures are shown. By default, it is their own."""


@dataclass(frozen=True)
class Folds:
    """Groups of tables that are collapsed until the reader opens them."""

    title: str
    folded: dict[str, list[Table]]
    """The tables, by the line that opens them."""


@dataclass(frozen=True)
class Prose:
    title: str
    sections: dict[str, list[str]]
    """The items of a list under each heading. Those under the heading "" are paragraphs."""


Part = Table | Plot | Gallery | Folds | Prose


def png_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def picture_url(picture: Image.Image | np.ndarray) -> str:
    if not isinstance(picture, Image.Image):
        picture = Image.fromarray(picture)
    png = io.BytesIO()
    picture.save(png, "PNG")
    return png_url(png.getvalue())


@cache
def _template() -> jinja2.Template:
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(_TEMPLATE)


def write_page(
    path: Path,
    title: str,
    lead: list[str],
    parts: list[Part],
    warnings: Sequence[str] = (),
    verdict: Sequence[str] = (),
    overview: Table | None = None,
) -> None:
    """Write a page, leaving out empty tables. Each plot is also saved beside it, in `plots/`."""
    shown: dict[str, Part] = {}
    for part in parts:
        if isinstance(part, Table) and not part.rows:
            continue
        anchor = "-".join(re.findall("[a-z0-9]+", part.title.lower().replace("'", "")))[:80]
        if anchor in shown:
            anchor += f"-{len(shown)}"
        shown[anchor] = part
    for anchor, part in shown.items():
        if isinstance(part, Plot):
            for suffix in ("pdf", "svg"):
                with replacing(path.parent / PLOTS / f"{anchor}.{suffix}", durable=False) as file:
                    file.write_bytes(part.picture.files()[suffix])
    text: dict[str, object] = {
        "title": title,
        "verdict": verdict,
        "warnings": warnings,
        "lead": lead,
    }
    text |= {"overview": overview}
    write_text(path, _template().render(text, parts=shown, plots=PLOTS, png_url=png_url))
