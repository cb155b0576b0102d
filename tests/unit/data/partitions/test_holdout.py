from pathlib import Path

import pytest
from samples import split_of, write_patients


@pytest.mark.parametrize("grouped", [False, True])
def test_one_more_unit_moves_no_other_between_splits_or_out_of_the_subset(grouped):
    manifest = Path(write_patients(Path("scans"), 90))
    rows = [row if grouped else row.rpartition(",")[0] for row in manifest.read_text().splitlines()]
    sides = []
    for kept in (rows, rows[: -3 if grouped else -1]):
        manifest.write_text("\n".join(kept))
        split = split_of(data=manifest, epsilon=1, subset=0.7, val_fraction=0.2)
        sides.append(
            {
                one.cache.describe(index): name
                for data in split.clients.values()
                for name, one in data.items()
                for index in one.indices
            }
        )
    assert sides[1].items() <= sides[0].items()
    shares = [list(sides[0].values()).count(name) / 270 for name in ("train", "val", "test")]
    assert shares == pytest.approx([0.7 * 0.55, 0.7 * 0.2, 0.7 * 0.25], abs=0.1)
