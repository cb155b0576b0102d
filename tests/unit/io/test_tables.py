"""Manifests and partition files, as spreadsheets save them."""

import csv
import io
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fl_sim import InputError
from fl_sim.io.tables import read_table

reusing_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
CELLS = st.text("ab é,;\t|\"'=1\n", min_size=1, max_size=6).map(str.strip).filter(bool)


@reusing_folder
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    above=st.sampled_from([[], [["Export, March"], []]]),
    header=st.sampled_from([["path", "label"], [" PATH", "Label ", ""]]),
)
def test_a_table_reads_the_same_however_it_was_saved(
    rows, separator, encoding, line_end, above, header
):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=line_end).writerows(
        [*above, header, ["", ""], *rows, []]
    )
    Path("table.csv").write_bytes(text.getvalue().encode(encoding))
    columns = read_table(Path("table.csv"), ["path", "label"]).columns
    assert list(zip(columns["path"], columns["label"], strict=True)) == rows


@reusing_folder
@given(st.sampled_from([b"", b"path,label\n", b"\xff\xfe"]), st.binary(max_size=60))
def test_any_bytes_give_a_table_or_an_error_that_names_the_file(start, rest):
    Path("table.csv").write_bytes(start + rest)
    try:
        table = read_table(Path("table.csv"), ["path", "label"])
    except InputError as error:
        assert "table.csv" in str(error)
    else:
        assert len(table.columns["path"]) == len(table.columns["label"]) > 0
