"""Stand-ins for two years of graded images, in 2025.csv and 2026.csv. They need no download.

They are the handwritten digits that come with scikit-learn (Alpaydin and Kaynak, 1998). The
patients, their ages and their hospitals are made up.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

HEADER = "path,label,client,group,sex,age"
NOISE = {"oslo": 10, "bergen": 20, "tromso": 60}  # as though their cameras differed

digits, rng = load_digits(), np.random.default_rng(0)
Path("eyes").mkdir(exist_ok=True)
rows: dict[int, list[str]] = {2025: [], 2026: []}
for grade in range(5):
    images = digits.images[digits.target == grade]
    for first in range(0, len(images) - 1, 2):
        patient, age = f"p{grade}-{first}", rng.integers(30, 90)
        site = rng.choice(list(NOISE))
        year = 2026 if site == "tromso" or rng.random() < 0.3 else 2025
        noise = NOISE[site] + (70 if age >= 70 else 0)  # as though cataracts blurred them
        sex = rng.choice(["F", "M"])
        for eye, image in zip(("left", "right"), images[first:], strict=False):
            pixels = 15 * image + rng.normal(0, noise, (8, 8))
            path = f"eyes/{patient}-{eye}.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
            rows[year].append(f"{path},{grade},{site},{patient},{sex},{age}")
Path("2025.csv").write_text("\n".join([HEADER, *rows[2025]]) + "\n")
Path("2026.csv").write_text("\n".join([HEADER, *rows[2025], *rows[2026]]) + "\n")
print("wrote eyes/, 2025.csv and 2026.csv")
