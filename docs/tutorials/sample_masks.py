"""Stand-ins for three hospitals' images and masks, in lesions/<site>/. They need no download."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

TISSUE = {"oslo": (190, 120, 110), "bergen": (150, 110, 120), "tromso": (200, 150, 110)}

rng = np.random.default_rng(0)
for site, colour in TISSUE.items():
    for number in range(40):
        mask = Image.new("L", (128, 96))
        if number % 5:  # one image in five has no lesion
            x, y, width, height = rng.integers((10, 10, 20, 20), (70, 45, 50, 45))
            ImageDraw.Draw(mask).ellipse((x, y, x + width, y + height), fill=255)
        lesion = np.asarray(mask.filter(ImageFilter.GaussianBlur(2)))[..., None] / 255
        pixels = colour - 60 * lesion + rng.normal(0, 20, (96, 128, 3))
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        for folder, picture in (("images", image), ("masks", mask)):
            Path("lesions", site, folder).mkdir(parents=True, exist_ok=True)
            picture.save(Path("lesions", site, folder, f"{number}.png"))
print("wrote lesions/")
