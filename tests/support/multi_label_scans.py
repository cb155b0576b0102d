import numpy as np
from PIL import Image

FINDINGS = ("Edema", "Mass", "Nodule")


def drawn(count, seed):
    """Each finding is a bright band in its own rows."""
    rng = np.random.default_rng(seed)
    marks = rng.random((count, 3)) < (0.5, 0.35, 0.25)
    images = rng.integers(0, 100, (count, 8, 8, 3), np.uint8)
    images[:, :6] += (140 * marks.repeat(2, axis=1)).astype(np.uint8)[..., None, None]
    return images, marks


def joined(marks, separator="|"):
    return separator.join(np.array(FINDINGS)[marks])


def write_scans(root):
    """all.csv lists the sites a, b and c, and each has its own list too."""
    everyone = []
    for seed, site in enumerate("abc"):
        (root / site).mkdir()
        rows = []
        for number, (image, marks) in enumerate(zip(*drawn(80, seed), strict=True)):
            Image.fromarray(image).save(root / site / f"{number}.png")
            labels = joined(marks) or "No Finding"
            rows.append(f"{site}/{number}.png,{labels},{site},{site}{number // 2}")
        everyone += rows
        for name, own in ((site, rows), ("all", everyone)):
            (root / f"{name}.csv").write_text("\n".join(["path,label,domain,group", *own]))
    return root
