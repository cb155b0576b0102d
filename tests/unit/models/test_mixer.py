import pytest
import timm
import torch
from references import painted
from samples import TINY_VIT

from fl_sim.models.factory import create_network
from fl_sim.models.mixer import MixedNetwork, Mixing
from fl_sim.models.prompts import Frame


@pytest.mark.parametrize(("experts", "expected"), [(3, 11_911_344), (5, 12_051_024)])
def test_parameter_counts_are_the_papers(experts, expected):
    frame = Frame(224, None)
    assert len(frame.border) == 69_840
    with torch.device("meta"):
        network, embedder = (
            timm.create_model("test_resnet"),
            timm.create_model("resnet18", num_classes=0),
        )
        model = MixedNetwork(network, frame, experts, embedder, Mixing())
    assert (
        sum(p.numel() for n, p in model.named_parameters() if not n.startswith(("network", "head")))
        == expected
    )


@pytest.mark.parametrize(
    "mixing",
    [
        Mixing(),
        Mixing(activation="none"),
        Mixing(activation="softmax"),
        Mixing(normalize=False),
        Mixing(weights="constant"),
        Mixing(gain=0.5),
        Mixing(experts=2),
    ],
)
@torch.no_grad()
def test_the_mixer_equals_the_algorithm_worked_by_hand(mixing):
    network, embedder = (
        create_network("vit_mini", TINY_VIT, 3, 8),
        create_network("test_resnet", {}, 0, 8),
    )
    model = MixedNetwork(network, Frame(8, 1), 3, embedder, mixing).train()
    model.route = "mixed"
    experts = [painted(expert.normal_()) for expert in model.experts][: mixing.experts]
    gain = 0.5 * sum(p.norm() for p in experts) / 3 if mixing.gain else 1
    experts = [p / p.norm() for p in experts] if mixing.normalize else experts
    images = torch.randn(4, 3, 8, 8)
    for x, logits in zip(images, model(images), strict=True):
        z_x = model.image_projection(embedder(x[None]))[0]
        scores = torch.stack([z_x @ model.expert_projection(embedder(p[None]))[0] for p in experts])
        weights = {"tanh": scores.tanh(), "none": scores, "softmax": scores.softmax(0)}[
            mixing.activation
        ]
        weights = [1 / 3] * 3 if mixing.weights == "constant" else weights
        prompt = gain * sum(weight * p for weight, p in zip(weights, experts, strict=True))
        torch.testing.assert_close(logits, network((x + prompt)[None])[0], atol=1e-5, rtol=1e-4)
    assert not embedder.training
