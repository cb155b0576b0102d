import numpy as np
import torch
from samples import prepare

from fl_sim.methods.registry import create_runner
from fl_sim.protocol.plan import RoundInfo


def test_a_network_that_caches_weights_in_evaluation_is_scored_with_the_newest(tiny):
    network = {"model": "tiny_vit_5m_224", "model_args": {}, "image_size": 64}
    prepared, rng = prepare(tiny | network | {"method": "fedavg"}), np.random.default_rng(0)
    newer = prepared.initial | {
        name: rng.normal(0, 5, tensor.shape).astype("f4")
        for name, tensor in prepared.initial.items()
        if name.endswith("attention_biases")
    }
    logits = []
    for history in ([prepared.initial], [prepared.initial, newer], [newer]):
        runner = create_runner(prepared.plan.job, torch.device("cpu"))
        for weights in history:
            runner.weights.load(weights, {})
            scored = runner.evaluate(
                "c00", RoundInfo(round=1, phase="train"), prepared.data["c00"]
            )[1]
        logits.append(scored["test"].tobytes())
    assert logits[0] != logits[1] == logits[2]
