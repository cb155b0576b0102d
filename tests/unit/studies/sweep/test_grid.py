import pytest
import torch
from samples import ROOT, resolved

from fl_sim.methods.registry import methods
from fl_sim.models.naming import fixed_image_size
from fl_sim.runs.plan.planning import make_job
from fl_sim.studies.sweep.grid import read_sweep
from fl_sim.training.model_building import assign_roles, build_model

SWEEP_FILES = sorted(
    path for path in (ROOT / "experiments").rglob("*.toml") if "[grid]" in path.read_text()
)


@pytest.mark.parametrize("path", SWEEP_FILES, ids=lambda path: str(path.relative_to(ROOT)))
@pytest.mark.long
def test_every_sweep_file_in_experiments_is_valid(path, monkeypatch):
    """All that needs neither data nor weights: each cell's settings, and its model."""
    built = set()
    monkeypatch.syspath_prepend(path.parent)
    for _, raw in read_sweep(str(path), {}).cells:
        settings = resolved(raw)
        if (key := (settings.method, settings.model, str(settings.method_args))) not in built:
            built.add(key)
            job = make_job(settings, ("a", "b"), ("x", "y", "z"), fixed_image_size(settings) or 32)
            with torch.device("meta"):
                method = methods.create(settings)
                assert assign_roles(
                    method,
                    build_model(method, job, pretrained=False),
                    job,
                )
    assert built
