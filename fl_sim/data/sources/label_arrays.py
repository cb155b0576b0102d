"""Reading the array of labels in an .npz file."""

from pathlib import Path

import numpy as np

from fl_sim.data.sources.listing import Listing
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import name_key, natural_order, unify


def one_label_listing(
    path: Path, values: np.ndarray, splits: np.ndarray, class_names: list[str] | None
) -> Listing:
    """Read one column of names or numbers, or else one-hot columns."""
    if values.shape[1] == 1:
        classes, labels = _classes(path, values.ravel(), class_names)
        return Listing(classes, labels, splits)
    classes = _column_classes(path, values, class_names)
    if (values.sum(axis=1) != 1).any():
        raise InputError(
            f"{path} has several labels for an image, or none. Give `--task multi-label`."
        )
    return Listing(classes, values.argmax(axis=1), splits)


def label_matrix_listing(
    path: Path, values: np.ndarray, splits: np.ndarray, class_names: list[str] | None
) -> Listing:
    """Read a column of 0/1 labels for each class."""
    return Listing.from_label_matrix(
        _column_classes(path, values, class_names), values == 1, splits
    )


def _column_classes(path: Path, values: np.ndarray, class_names: list[str] | None) -> list[str]:
    """Name the class of each 0/1 column."""
    columns = values.shape[1]
    if columns < 2 or not len(values) or not np.isin(values, (0, 1)).all():
        raise InputError(
            f"{path}: multi-label or one-hot labels need a column of 0 and 1 for each class."
        )
    classes = class_names or [str(label) for label in range(columns)]
    if not len(set(map(name_key, classes))) == len(classes) == columns:
        raise InputError(f"{path}: `classes` needs a distinct name for each column of labels.")
    return classes


def _classes(
    path: Path, values: np.ndarray, class_names: list[str] | None
) -> tuple[list[str], np.ndarray]:
    """Turn one column of names or numbers into the classes, and each image's class number."""
    if not len(values):
        raise InputError(f"{path} holds no images.")
    if values.dtype.kind not in "US":
        if not (np.isfinite(values).all() and (values >= 0).all() and (values % 1 == 0).all()):
            raise InputError(f"{path}: labels must be names, or whole numbers from 0.")
        values = values.astype(np.int64)
        if class_names is not None:
            if values.max() >= len(class_names) or len(set(map(name_key, class_names))) < len(
                class_names
            ):
                raise InputError(
                    f"{path}: `classes` needs a distinct name for each label up to {values.max()}."
                )
            return class_names, values
    names = unify(values.astype(str).tolist())
    classes = natural_order(set(names))
    code = {name: label for label, name in enumerate(classes)}
    return classes, np.array([code[name] for name in names])
