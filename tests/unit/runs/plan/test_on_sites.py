import pytest

import fl_sim
from fl_sim.runs.plan.on_sites import agree_on_classes


def test_a_class_that_the_federation_lacks_is_named_with_the_way_out():
    held = {"bergen": ("Benign", "melanoma"), "oslo": ("benign", "melanoma", "mole")}
    with pytest.raises(fl_sim.InputError) as raised:
        agree_on_classes(held, ())
    assert str(raised.value) == (
        "site 'oslo' has the class 'mole', which the federation lacks (benign, melanoma).\n"
        "Rename data/oslo/mole, or add it to `classes`."
    )
    assert agree_on_classes(held, ("mole", "benign", "melanoma")) == ("mole", "benign", "melanoma")
