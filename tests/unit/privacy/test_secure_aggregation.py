import numpy as np
import pytest

import fl_sim
from fl_sim.privacy.secure_aggregation import decode_sum, encode_upload


def test_the_sum_is_exact_up_to_the_limit_and_an_overflow_is_refused():
    def upload(client, value, on="round"):
        secrets = {
            other: "".join(sorted(client + other)).encode() for other in "abc" if other != client
        }
        return encode_upload({"w": np.array([value, -0.25])}, {}, 2, client, secrets, on)

    most = 2.0**35 / 3 / 2 - 1
    assert decode_sum(upload(one, most) for one in "abc")["w"] == pytest.approx([6 * most, -1.5])
    with pytest.raises(FloatingPointError, match="overflow"):
        upload("a", most + 2)
    with pytest.raises(fl_sim.RunError, match="do not cancel"):
        decode_sum([upload("a", 1), upload("b", 1), upload("c", 1, on="other weights")])
