import pytest

from fl_sim.engines.ray import Resources


@pytest.mark.parametrize(
    ("workers", "gpus", "share"), [(3, 1, 0.3333), (5, 2, 0.3333), (2, 4, 1.0), (2, 0, 0.0)]
)
def test_workers_shares_fit_on_the_gpus(workers, gpus, share):
    assert f"client-resources-num-gpus={share} " in Resources(workers, 1, gpus).simulation_config()
