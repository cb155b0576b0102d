"""Checks of the names, shapes and values of tensors that are to be stored, sent or summed."""

from collections.abc import Collection, Mapping

import numpy as np

from fl_sim.io.tensors import Tensors
from fl_sim.protocol.plan import TensorSpec
from fl_sim.utils.errors import listing


class NotFiniteError(ValueError, FloatingPointError):
    """A tensor holds NaN or infinity, so it is both invalid and a sign of divergence."""


def check_tensors(
    tensors: Tensors, expected: Collection[str], specs: Mapping[str, TensorSpec]
) -> None:
    """Raise a ValueError unless these are exactly the expected tensors, and all finite."""
    check_shapes(tensors, expected, specs)
    check_finite(tensors)


def check_shapes(
    tensors: Tensors,
    expected: Collection[str],
    specs: Mapping[str, TensorSpec],
    any_type: bool = False,
) -> None:
    """Raise a ValueError unless these are exactly the expected tensors, each in its shape.

    Only float32 may be sent. `any_type` is for tensors that stay on their client, such as counters.
    """
    mismatched = sorted(set(tensors) ^ set(expected))
    if mismatched:
        raise ValueError(f"it sent the wrong set of tensors ({listing(mismatched, most=3)})")
    for name, tensor in tensors.items():
        has_allowed_type = any_type or tensor.dtype == np.float32
        if tensor.shape != specs[name].shape or not has_allowed_type:
            raise ValueError(
                f"its {name} is {tensor.dtype} {tensor.shape}, not float32 {specs[name].shape}"
            )


def check_finite(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise NotFiniteError(f"its {name} holds NaN or infinity; a lower `lr` may help")
