import numpy as np
import pytest

from fl_sim.server.averaging import weighted_mean


@pytest.mark.parametrize("clients", [1, 8, 9, 21])
def test_the_streaming_mean_is_numpys_in_any_order_of_arrival(clients):
    rng = np.random.default_rng(clients)
    names = [f"c{number:02}" for number in range(clients)]
    weights = {name: int(rng.integers(1, 100)) for name in names}
    updates = {name: {"all": rng.normal(size=(3, 2)).astype("f4")} for name in names}
    for name in names[::-4]:
        updates[name]["some"] = np.array(rng.normal(), "f4")
    means = weighted_mean(updates, weights, updates.get)
    backwards = weighted_mean(dict(reversed(updates.items())), weights, updates.get)
    assert set(means) == {"all", "some"}
    for key, mean in means.items():
        senders = [name for name in names if key in updates[name]]
        expected = np.average([updates[n][key] for n in senders], 0, [weights[n] for n in senders])
        np.testing.assert_allclose(mean, expected, atol=1e-6)
        assert (mean.dtype, mean.tobytes()) == (np.float32, backwards[key].tobytes())
