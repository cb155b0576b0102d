"""Read a partition from a CSV file with the columns `index,client,split`."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fl_sim.data.partitions.samples import UNDECIDED, Samples, split_code
from fl_sim.io.tables import Table, read_table
from fl_sim.utils.names import unify


def apply_partition_file(samples: Samples, path: Path) -> Samples:
    """Give the samples the file's clients and splits. An image that it omits gets no client."""
    table = read_table(path, required=("index", "client"), optional=("split",))
    total = len(samples.labels)
    rows: dict[int, int] = {}
    for row, text in enumerate(table.required_cells("index")):
        # A spreadsheet may write 12 as 12.0 or 12,00. Three zeros could be a thousand.
        match = re.fullmatch(r"([0-9]{1,18})(?:[.,]00?)?", text)
        if not match:
            raise table.error(row, f"the index '{text}' is not a plain whole number.")
        index = int(match[1])
        if index >= total:
            raise table.error(row, f"the index {index} is beyond the data's last, {total - 1}.")
        if index in rows:
            raise table.error(row, f"the index {index} is also on line {table.lines[rows[index]]}.")
        rows[index] = row
    names = np.array(unify(table.required_cells("client")))
    clients = np.full(total, "", names.dtype)
    clients[list(rows)] = names
    splits = samples.splits.copy()
    if any(table.columns.get("split", ())):
        splits[list(rows)] = read_splits(table)
    return replace(samples, clients=clients, splits=splits)


def read_splits(table: Table) -> list[int]:
    """Read the column `split` as codes. It must be filled throughout, or not at all."""
    if not any(table.columns.get("split", ())):
        return [UNDECIDED] * len(table.lines)
    codes = [split_code(text) for text in table.required_cells("split")]
    if None in codes:
        row = codes.index(None)
        raise table.error(
            row, f"the split '{table.columns['split'][row]}' is not train, val or test."
        )
    return [code for code in codes if code is not None]
