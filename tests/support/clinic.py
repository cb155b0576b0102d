"""Generated images of five grades, with patients, sites, ages and a split, as a clinic has them."""

from pathlib import Path

import numpy as np
from PIL import Image
from samples import TINY, command

HEADER = "path,label,client,group,sex,age"
RUN = TINY | {"method": "closed-form", "val_fraction": 0.2}


def write_clinic(name, patients, sites="ab", hard_from=200, grades=5):
    """Write a manifest. A patient's two images depend on their number alone, so files can grow.

    Brightness rises with the grade, except in patients who are `hard_from` years old or more.
    """
    rows = [HEADER]
    for patient in patients:
        rng = np.random.default_rng(patient)
        age, sex = rng.integers(30, 90), rng.choice(["F", "M"])
        grade = patient // len(sites) % grades
        shown = rng.integers(grades) if age >= hard_from else grade
        for eye in "lr":
            pixels = rng.normal(50 + 25 * shown + rng.normal(0, 12), 20, (8, 8, 3))
            file = Path(name).parent / f"eyes/{patient}{eye}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            if not file.exists():
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)
            site = sites[patient % len(sites)]
            rows.append(f"eyes/{file.name},{grade},{site},p{patient},{sex},{age}")
    Path(name).write_text("\n".join(rows) + "\n")
    return Path(name).absolute()


def rows_where(source, name, keep):
    """Write the rows of a manifest whose cells pass a test, beside it."""
    header, *rows = Path(source).read_text().splitlines()
    kept = [row for row in rows if keep(dict(zip(header.split(","), row.split(","), strict=True)))]
    (path := Path(source).with_name(name)).write_text("\n".join([header, *kept]) + "\n")
    return path.absolute()


def export(run, out, *words):
    status, _, logged = command("export", run, "--out", out, *words)
    assert status == 0, logged
    return out


def point_sites(sites, manifest, **policy):
    for site in "abc":
        own = rows_where(manifest, f"{site}.csv", lambda row, site=site: row["client"] == site)
        sites.point(site, own, **policy)
