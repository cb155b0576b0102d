"""What tensors must be before they are stored, sent or summed."""

from collections.abc import Collection, Mapping

import numpy as np

from fl_sim.io.tensors import Tensors
from fl_sim.protocol.plan import TensorSpec
from fl_sim.utils.errors import listing


class NotFiniteError(ValueError, FloatingPointError):
    pass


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
    """Only float32 travels. With `any_type`, these stay on their client, as a counter may."""
    if odd := sorted(set(tensors) ^ set(expected)):
        raise ValueError(f"it sent the wrong set of tensors ({listing(odd, most=3)})")
    for name, tensor in tensors.items():
        if tensor.shape != specs[name].shape or not (any_type or tensor.dtype == np.float32):
            raise ValueError(
                f"its {name} is {tensor.dtype} {tensor.shape}, not float32 {specs[name].shape}"
            )


def check_finite(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise NotFiniteError(f"its {name} holds NaN or infinity; a lower `lr` may help")
