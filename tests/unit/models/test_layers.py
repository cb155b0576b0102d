import pytest
import timm

from fl_sim import InputError
from fl_sim.models.layers import layer_names


def test_selecting_a_kind_of_layer_that_the_model_lacks_is_an_error():
    with pytest.raises(InputError, match="no attention layers"):
        layer_names(timm.create_model("test_resnet"), "attention")
