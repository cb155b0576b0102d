import pytest
from samples import command, flags

from fl_sim.engines.ray import Resources


@pytest.mark.parametrize(
    ("workers", "gpus", "share"), [(3, 1, 0.3333), (5, 2, 0.3333), (2, 4, 1.0), (2, 0, 0.0)]
)
def test_workers_shares_fit_on_the_gpus(workers, gpus, share):
    assert f"client-resources-num-gpus={share} " in Resources(workers, 1, gpus).simulation_config()


def test_a_python_without_ray_is_told_to_use_the_inline_engine(tiny, monkeypatch):
    monkeypatch.setattr("fl_sim.engines.ray.find_spec", lambda _: None)
    status, _, errors = command("run", *flags(tiny | {"engine": "ray"}))
    assert (status, "`--engine inline`" in errors) == (2, True)
    assert command("run", *flags(tiny | {"rounds": 1}))[0] == 0
