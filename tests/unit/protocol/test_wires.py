import numpy as np
import pytest

from fl_sim.protocol.checks import check_tensors
from fl_sim.protocol.plan import TensorSpec
from fl_sim.protocol.wires import FlatWire


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"w": np.ones(2, "f4"), "x": np.ones(1, "f4")}, "wrong set of tensors"),
        ({}, "wrong set of tensors"),
        ({"w": np.ones(3, "f4")}, r"not float32 \(2,\)"),
        ({"w": np.ones(2, "f8")}, "is float64"),
        ({"w": np.array([1, np.inf], "f4")}, "NaN or infinity"),
    ],
)
def test_a_reply_with_the_wrong_tensors_is_refused(sent, cause):
    with pytest.raises(ValueError, match=cause):
        check_tensors(
            FlatWire().unpack(FlatWire().pack(sent)),
            ["w"],
            {"w": TensorSpec(shape=(2,), role="shared")},
        )


def test_a_layout_that_disagrees_with_its_array_is_refused():
    short, long = (FlatWire().pack({"w": np.ones(size, "f4")}) for size in (2, 3))
    short["float32"] = long["float32"]
    with pytest.raises(ValueError, match="lists 2 numbers, and it sent 3"):
        FlatWire().unpack(short)
