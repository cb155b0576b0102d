"""A self-contained HTML page of tables and pictures. All text in it is escaped."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from fl_sim.basics.files import write_text
from fl_sim.reports.table_formats import Table

# Held here because Flower's app bundle drops .html files.
_TEMPLATE = """\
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
summary { font-weight: 600; margin: 1.2rem 0 .5rem; cursor: pointer }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #e3e7ec }
th { vertical-align: bottom; border-bottom-color: #8b95a3 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
img { max-width: 100% }
.warning { background: #fff4e0; border-left: 4px solid #c76b00; padding: .4rem .8rem }
.note { color: #566070; font-size: .9rem }
.samples { display: flex; flex-wrap: wrap; gap: .8rem 1.5rem }
figure { margin: 0 }
figure img { display: block; image-rendering: pixelated }
</style></head><body>
<h1>{{ title }}</h1>
{% for line in warnings %}<p class="warning"><strong>Warning:</strong> {{ line }}</p>
{% endfor %}
{% for line in lead %}<p>{{ line }}</p>
{% endfor %}
{% for part in parts %}
{% if part.header is defined %}
{% set long = part.rows | length > 40 %}
{% if long %}<details><summary>{{ part.title }} ({{ part.rows | length }} rows)</summary>
{% else %}<h2>{{ part.title }}</h2>{% endif %}
<div class="wide"><table>
<tr>{% for cell in part.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in part.rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
{% for note in part.notes %}<p class="note">{{ note }}</p>{% endfor %}
{% if long %}</details>{% endif %}
{% else %}
<h2>{{ part.title }}</h2>
{% if part.address is defined %}<img alt="{{ part.title }}" src="{{ part.address }}">
{% else %}<div class="samples">{% for caption, address in part.pictures %}
<figure><img alt="" src="{{ address }}"><figcaption>{{ caption }}</figcaption></figure>
{% endfor %}</div>{% endif %}
<p class="note">{{ part.note }}</p>
{% endif %}
{% endfor %}
</body></html>
"""


@dataclass(frozen=True)
class Plot:
    title: str
    address: str
    note: str = ""


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: list[tuple[str, str]]
    """Captions and addresses."""
    note: str = ""


Part = Table | Plot | Gallery


def png_address(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def picture_address(picture: Image.Image | np.ndarray) -> str:
    png = io.BytesIO()
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(png, "PNG")
    return png_address(png.getvalue())


@cache
def _template() -> jinja2.Template:
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(_TEMPLATE)


def write_page(
    path: Path, title: str, lead: list[str], parts: list[Part], warnings: Sequence[str] = ()
) -> None:
    shown = [part for part in parts if not isinstance(part, Table) or part.rows]
    write_text(path, _template().render(title=title, warnings=warnings, lead=lead, parts=shown))
