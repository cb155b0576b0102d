import numpy as np
import pytest
import torch
from samples import TINY_VIT, prepare

from fl_sim.methods.registry import create_runner
from fl_sim.protocol.plan import RoundInfo
from fl_sim.training import gradient_clipping


def by_a_plain_loop(model, loader, names, units, positions, clip):
    parameters, total = [model.get_parameter(name) for name in names], 0
    for unit in np.unique(units[positions]):
        gradients = []
        for position in np.flatnonzero(units == unit):
            logits = model.eval()(loader.images(np.array([position])))
            loss = torch.nn.functional.cross_entropy(
                logits, torch.tensor([loader.targets[position]])
            )
            gradients.append(torch.cat([g.ravel() for g in torch.autograd.grad(loss, parameters)]))
        mean = torch.stack(gradients).mean(dim=0)
        total = total + mean * min(1, clip / mean.norm())
    return total


@pytest.mark.parametrize("unit", ["image", "patient", "patient in parts"])
@pytest.mark.parametrize(
    "method", ["linear-probe", "lora", "ffa-lora", "fedperfix-prefix-only", "fedperfix", "fedbn"]
)
@pytest.mark.long
def test_clipped_gradients_are_a_plain_loops_with_every_speed_up(
    tiny, patients, method, unit, monkeypatch
):
    monkeypatch.setattr("fl_sim.models.speedups.onednn.onednn_is_faster", lambda: True)
    monkeypatch.setattr("fl_sim.models.speedups.onednn._MIN_MULTIPLICATIONS", 0)
    if unit == "patient in parts":  # as when one patient's gradients do not fit in memory
        monkeypatch.setattr(gradient_clipping, "_MAX_GRADIENT_ELEMENTS", 1)
    given = {"method": method, "model_args": TINY_VIT | {"init_values": 0.5}, "epsilon": 3}
    given |= (
        {"partition": "iid"} if unit == "image" else {"data": patients, "partition": "manifest"}
    )
    prepared = prepare(tiny | given | {"clip": 0.7, "batch_size": 200})
    job, client = prepared.plan.job, prepared.plan.job.clients[0]
    fast, plain = (create_runner(job, torch.device("cpu"), speedups) for speedups in (True, False))
    rng, data, seen = np.random.default_rng(0), prepared.data[client], []
    trained = [name for name, spec in fast.weights.specs.items() if spec.role != "frozen"]
    moved = {
        n: t + rng.normal(0, 0.1, t.shape).astype("f4")
        for n, t in fast.weights.read(trained).items()
    }
    for runner in (fast, plain):
        runner.weights.load(moved, moved)

    def watched(parameters, loss_of, positions, dp_sgd, real=gradient_clipping.clipped_sum):
        sums = real(parameters, loss_of, positions, dp_sgd)
        seen.append((torch.cat(sums).float(), positions, dp_sgd.units))
        return sums

    monkeypatch.setattr(gradient_clipping, "clipped_sum", watched)
    fast.train(client, RoundInfo(round=1, phase=list(fast.phases)[-1]), data, bytes(32))
    (total, positions, units), loader = seen[0], plain.loader(data, "train")
    assert len(positions) == len(set(units)) * (1 if unit == "image" else 3)
    names = [name for name, _ in plain.model.named_parameters() if name in trained]
    expected, unclipped = (
        by_a_plain_loop(plain.model, loader, names, units, positions, clip) for clip in (0.7, 1e9)
    )
    torch.testing.assert_close(total, expected, atol=2e-5, rtol=1e-4)
    assert (unclipped - expected).norm() > 0.01
    assert type(fast.model).__name__ == "ClassTokenViT"
