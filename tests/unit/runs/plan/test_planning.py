import pytest

import fl_sim


def test_classes_obey_their_limit(tiny):
    with pytest.raises(fl_sim.InputError, match="50,001 classes; the limit is 50,000") as raised:
        fl_sim.run(**tiny, classes=[str(number) for number in range(50_001)])
    assert len(str(raised.value)) < 200
