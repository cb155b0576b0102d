"""Images listed in a CSV file: path, label, and optionally client, domain, split and group."""

import os
import re
import unicodedata
from pathlib import Path

from fl_sim.basics.errors import listing
from fl_sim.basics.text_files import Table, read_table
from fl_sim.data.image_files import Decoding, from_files
from fl_sim.data.listing import Source, on_disk
from fl_sim.data.partitions.partition_file import read_splits

_NAMED_COLUMNS = ("client", "domain", "group")


def manifest_source(path: Path, decoding: Decoding) -> Source:
    table = read_table(path, required=("path", "label"), optional=(*_NAMED_COLUMNS, "split"))
    written = table.filled("path")
    places = [_locate(path.parent, text) for text in written]
    _refuse_repeats(table, places)
    files = [on_disk(place, text) for place, text in zip(places, written, strict=True)]
    labels = [re.sub(r"^([0-9]+)[.,]00?$", r"\1", label) for label in table.filled("label")]
    columns = {
        name: table.filled(name) for name in _NAMED_COLUMNS if any(table.columns.get(name, ()))
    }
    notes = (
        [f"ignored the manifest's columns {listing(table.other_columns)}."]
        if table.other_columns
        else []
    )
    return from_files(path, files, labels, read_splits(table), columns, notes, decoding)


def _locate(base: Path, text: str) -> Path:
    """The file that a path means, though it was written on Windows or macOS."""
    if os.path.exists(base / text):
        return base / text
    text = text.replace("\\", "/")
    # A path with a drive letter cannot exist here: look for its longest tail beside the manifest.
    parts = text.split("/")
    on_a_drive = re.match(r"[A-Za-z]:/|//", text)
    tails = (
        ["/".join(parts[start:]).lstrip("/") for start in range(1, len(parts))]
        if on_a_drive
        else [text]
    )
    for tail in tails:
        for spelling in (unicodedata.normalize("NFC", tail), unicodedata.normalize("NFD", tail)):
            if os.path.isfile(base / spelling):
                return base / spelling
    return base / text


def _refuse_repeats(table: Table, places: list[Path]) -> None:
    rows: dict[str, int] = {}
    for row, place in enumerate(places):
        if (first := rows.setdefault(os.path.normpath(place), row)) != row:
            name = table.columns["path"][row]
            raise table.error(
                row, f"{name} is also on line {table.lines[first]}. List each image once."
            )
