"""Manifests and partition files, as spreadsheets save them."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import split_of, write_domains

from fl_sim import InputError
from fl_sim.io.tables import read_table
from fl_sim.io.text import read_text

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


def held(split):
    return {
        name: {side: one.fingerprint() for side, one in data.items()}
        for name, data in split.clients.items()
    }


@pytest.mark.parametrize(
    "spell",
    [str, lambda p: str(p).replace("/", "\\"), lambda p: f"D:\\scans\\{p}".replace("/", "\\")],
)
def test_a_manifest_with_clients_equals_the_folders_that_it_lists(spell):
    paths = sorted(write_domains(Path("data")).rglob("*.png"), reverse=True)
    Path("all.csv").write_text(
        "Client;Path;Label\n" + "".join(f"{p.parts[1]};{spell(p)};{p.parts[2]}\n" for p in paths)
    )
    assert held(split_of(data="all.csv")) == held(split_of(data="data", partition="domain"))


def test_a_patient_stays_on_one_side():
    paths = write_domains(Path("data")).rglob("*.png")
    Path("all.csv").write_text(
        "path,label,group\n" + "".join(f"{p},{p.parts[2]},{p.parts[1]}{p.stem}\n" for p in paths)
    )
    clients = split_of(data="all.csv", clients=3).clients.values()
    train, test = (
        {data[s].cache.columns["group"][i] for data in clients for i in data[s].indices}
        for s in ("train", "test")
    )
    assert len(train) + len(test) == len(train | test) == 32


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,class\na,b", "no header row with the columns path, label"),
        ("path,label\n0.png,\n", "line 2: the column 'label' is empty"),
        ('path,label\n0.png,"a\nb"', "holds a control character"),
        ("path,label\n0.png,a,b\n", "line 2: more cells"),
        ("path,label\n0.png,a\n./0.png,b", "line 3: ./0.png is also on line 2"),
        ("path,label\nnone.png,a\ngone.png,b", "gone.png: No such file"),
        ("path,label,split\n0.png,a,tset", "'tset' is not train, val or test"),
        (
            "path,label,split,group\n0.png,a,train,p\n1.png,b,test,p",
            "'p' has images in both train and test",
        ),
    ],
)
def test_an_ambiguous_manifest_is_refused_with_its_cause(text, cause):
    (manifest := write_domains(Path("data"), ["a"]) / "a/bar/all.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        split_of(data=manifest)


def test_a_partition_file_gives_each_index_its_client_and_split(shapes):
    Path("split.csv").write_text(
        "index,client,split\n"
        + "".join(f"{i}.0,{'xy'[i % 2]},{'Test' if i < 8 else 'train'}\n" for i in range(40))
    )
    clients = split_of(data=shapes, partition="split.csv").clients
    assert sorted(clients["y"]["test"].indices) == [1, 3, 5, 7]
    assert sorted(clients["x"]["train"].indices) == list(range(8, 40, 2))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("96,a", "beyond"),
        ("1,a\n1,b", "also on line 2"),
        ("1.000,a", "not a plain whole"),
        ("-1,a", "not a plain whole"),
    ],
)
def test_an_ambiguous_partition_file_is_refused_with_its_cause(shapes, rows, cause):
    Path("split.csv").write_text(f"index,client\n{rows}")
    with pytest.raises(InputError, match=cause):
        split_of(data=shapes, partition="split.csv")


NAMES = ["é", "Tromsø", "naïve €", "µm²", "“q”", "°C", "良性", "سرطان", "Łódź", "a\xa0b", "\u200b"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
def test_text_that_is_not_prose_is_read_in_its_own_encoding(encoding):
    for name in (one for one in NAMES if one.encode(encoding, "ignore").decode(encoding) == one):
        rare = "path,label\n" + "".join(
            f"{i}.png,{name if i == 777 else 'x'}\n" for i in range(999)
        )
        for text in (
            f'target = "{name}"',
            f"path|label\n0.png|{name}",
            f"# coding: cp1252 {name}",
            rare,
        ):
            Path("file").write_bytes(text.encode(encoding))
            assert read_text(Path("file")) == text
