import io
from pathlib import Path

import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")
VALUES = np.array([[0, 1000, 1051, 4095]])


def item(**tags):
    (one := pydicom.Dataset()).update(tags)
    return one


def scan(values=VALUES, photometric="MONOCHROME2", bits=12, **tags):
    one = item(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage, SOPInstanceUID="1.2.3")
    one.set_pixel_data(values.astype("i2" if values.min() < 0 else "u2"), photometric, bits)
    one.update(tags)
    return one


def saved(one, path=None):
    one.save_as(file := io.BytesIO(), enforce_file_format=True)
    if path:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(file.getvalue())
    return file.getvalue()


def write_scans(root, suffixes=(".dcm",), **tags):
    rng = np.random.default_rng(list(str(root).encode()))
    for number in range(24):
        values = rng.integers(900, 1100, (8, 8))
        values[2 * (number % 2)] += 100
        path = root / "ab"[number % 2] / f"{number}{suffixes[number % len(suffixes)]}"
        saved(scan(values, **{"PatientID": f"{root.name}{number}"} | tags), path)
