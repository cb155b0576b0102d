from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from references import logits_by_hand
from samples import TINY_VIT

from fl_sim.models.experts import ExpertMixture, Frames, Keys, Prefixes
from fl_sim.models.factory import create_network
from fl_sim.models.speedups.class_token import use_class_token


def random_mixture(experts=3, depth=None):
    torch.manual_seed(0)
    network = create_network("vit_mini", TINY_VIT, 3, 8)
    model = ExpertMixture(network, Prefixes(network, 4, 1.5, depth), experts, Keys(experts, 16, 1))
    for parameter in (*model.experts.parameters(), *model.keys.parameters()):
        parameter.detach().normal_(std=0.5)
    model.route = "mixed"
    return model.eval()


@pytest.mark.parametrize("depth", [None, 1])
@pytest.mark.parametrize("shortened", [False, True])
@torch.no_grad()
def test_the_mixed_attention_equals_its_formula_worked_by_hand(depth, shortened):
    model, images = random_mixture(depth=depth), torch.randn(4, 3, 8, 8)
    if shortened:
        use_class_token(model)
    expected = torch.stack([logits_by_hand(model, image) for image in images])
    torch.testing.assert_close(model(images), expected, atol=1e-5, rtol=1e-4)
    assert (expected - model.network(images)).abs().max() > 0.01


@torch.no_grad()
def test_frames_are_mixed_at_their_own_size():
    network = create_network("vit_mini", TINY_VIT, 3, 8)
    model, images = ExpertMixture(network, Frames(8, 1), 2, None).eval(), torch.randn(2, 3, 8, 8)
    model.route = "mixed"
    model.experts[0]["frame"].fill_(1), model.experts[1]["frame"].fill_(3)
    framed = images + 2
    framed[:, :, 1:-1, 1:-1] -= 2
    torch.testing.assert_close(model(images), network(framed))


@torch.no_grad()
def test_weights_start_equal_and_no_key_saturates_them():
    model, features = random_mixture(), 100 * torch.randn(50, 16)
    model.keys.weight.copy_(1e4 * features[:3]), model.keys.bias.fill_(1e6)
    assert 0.3 < (3 * model.expert_weights(features) - 1).abs().max() < np.tanh(2**0.5)
    model.keys = Keys(3, 16, 1)
    torch.testing.assert_close(model.expert_weights(features), torch.full((50, 3), 1 / 3))


@pytest.mark.parametrize("experts", [2, 6])
@torch.no_grad()
def test_an_image_takes_one_prompted_pass_and_its_query_however_many_experts_there_are(experts):
    model, passes = random_mixture(experts), []
    adapter = model.network.blocks[0].attn.adapter
    adapter.register_forward_hook(lambda _, x, out: passes.append((len(x[0]), out is not None)))
    model(torch.randn(5, 3, 8, 8))
    model.keys = None
    model(torch.randn(7, 3, 8, 8))
    assert passes == [(5, False), (5, True), (7, True)]


@torch.no_grad()
def test_threads_that_share_a_model_do_not_get_each_others_weights():
    model, images = random_mixture(), torch.randn(2, 1, 3, 8, 8)
    expected, both = [model(one) for one in images], Barrier(2)
    model.network.blocks[0].register_forward_pre_hook(lambda *_: [both.wait(10), None][1])
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(model, images)), expected)
