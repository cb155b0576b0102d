import pytest
from samples import split_of, table

from fl_sim.settings.fields import validate
from fl_sim.utils.errors import InputError


def read(cells, subgroups, header="age", separator=","):
    """Return the subgroup of each cell, in their order."""
    rows = [(f"i/{at}.png", "ab"[at % 2], cell) for at, cell in enumerate(cells)]
    data = table(separator.join(["path", "label", header]), rows, separator=separator)
    split = split_of(data=data, subgroups=subgroups, clients=1, min_samples=1)
    (groups,) = split.subgroups.values()
    cache = split.clients["c00"]["train"].cache
    by_path = {cache.describe(index): name for name, members in groups.items() for index in members}
    return [by_path[row[0]] for row in rows]


def test_numbers_as_people_write_them_fall_in_their_ranges():
    cells = ["49.9", "50", "69,5", "070Y", "90+", ">89", "", "NA", "7.0"]
    assert read(cells, "Age:70:50", separator=";") == [
        *("under 50", "50 to under 70", "50 to under 70"),
        *["70 and over"] * 3,
        *("(missing)", "(missing)", "under 50"),
    ]


def test_values_that_differ_only_in_case_or_by_a_spreadsheet_are_one_subgroup():
    assert read(["F", "f", "1", "1.0", "none", ""], "x", "x") == [*"ff11", "none", "(missing)"]


@pytest.mark.parametrize("cell", ["sixty", "1,000", "60+", "50-59", "006M"])
def test_a_cell_that_could_be_in_either_range_is_refused_by_its_image(cell):
    with pytest.raises(InputError, match=r"for i/2\.png it is .*no plain number"):
        read(["40", "80", cell, "50"], "age:70", separator=";")


def test_an_unknown_column_and_one_with_too_many_values_are_refused():
    with pytest.raises(InputError, match=r"names 'agee'.*Did you mean 'age'"):
        read(["1", "2", "3", "4"], "agee")
    with pytest.raises(InputError, match=r"101 values.*cut points, as age:50:70"):
        read(list(map(str, range(101))), "age")


@pytest.mark.parametrize(
    "given",
    [{"subgroups": "age:old"}, {"subgroups": "sex,SEX"}, {"subgroups": ":5"}, {"prevalence": 5}],
)
def test_malformed_settings_are_refused(given):
    with pytest.raises(InputError, match=next(iter(given))):
        validate(given)


def test_prevalence_and_positive_are_read_in_each_of_their_forms():
    assert {validate({"prevalence": one}).prevalence for one in ("5%", "0,05", 0.05)} == {0.05}
    assert {validate({"positive": one}).positive for one in (2, "2", [2])} == {("2",)}
