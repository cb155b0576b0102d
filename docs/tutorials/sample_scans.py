"""Stand-ins for three hospitals' images, in scans/<site>/<class>/. They need no download.

They are the handwritten digits that come with scikit-learn (Alpaydin and Kaynak, 1998).
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

CLASSES = {3: "three", 5: "five", 8: "eight"}
NOISE = {"oslo": 5, "bergen": 25, "tromso": 50}  # as though their scanners differed

digits, rng = load_digits(), np.random.default_rng(0)
for number, index in enumerate(np.flatnonzero(np.isin(digits.target, list(CLASSES)))):
    site = list(NOISE)[rng.integers(len(NOISE))]
    folder = Path("scans", site, CLASSES[digits.target[index]])
    folder.mkdir(parents=True, exist_ok=True)
    pixels = 15 * digits.images[index] + rng.normal(0, NOISE[site], (8, 8))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
print("wrote scans/")
