from pathlib import Path

import pytest
from samples import split_of

from fl_sim import InputError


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
