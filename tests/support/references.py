from functools import partial

import torch
from samples import A2XP_ARGS

from fl_sim.training import gradient_clipping


def with_arguments(settings, **arguments):
    return settings | {"method_args": A2XP_ARGS | arguments}


def painted(prompt, side=8, width=1):
    image, border = torch.zeros(3, side, side), torch.ones(3, side, side, dtype=torch.bool)
    border[:, width:-width, width:-width] = False
    return image.masked_scatter(border, prompt)


def feature_by_hand(network, image, experts=(), weights=()):
    """One image, one head and one expert at a time: K + 1.5 sum(w P_k), and likewise V."""
    x = network._pos_embed(network.patch_embed(image[None]))[0]
    for number, block in enumerate(network.blocks):
        z = block.norm1(x)
        q, k, v = block.attn.qkv(z).chunk(3, dim=1)
        for expert, weight in zip(experts, weights, strict=True):
            if (at := number - len(network.blocks) + len(expert["up"])) >= 0:
                hidden = (z @ expert["down"][at].T + expert["down_bias"][at]).tanh()
                p_k, p_v = (hidden @ expert["up"][at] + expert["up_bias"][at]).chunk(2, dim=1)
                k, v = k + 1.5 * weight * p_k, v + 1.5 * weight * p_v
        heads = [
            (q[:, h] @ k[:, h].T / 8**0.5).softmax(dim=1) @ v[:, h]
            for h in (slice(0, 8), slice(8, 16))
        ]
        x = x + block.attn.proj(torch.cat(heads, dim=1))
        x = x + block.mlp(block.norm2(x))
    return network.norm(x)[0]


def weights_by_hand(model, image, visible):
    z = feature_by_hand(model.network, image).detach()
    z, weights = z / z.square().mean().sqrt(), []
    for key, bias, shown in zip(model.keys.weight, model.keys.bias, visible, strict=True):
        score = (bias + (key * z).mean()) / (1 + bias**2 + key.square().mean()).sqrt()
        weights.append(shown * (1 + score.tanh()) / sum(visible))
    return weights


def logits_by_hand(model, image, visible=(1, 1, 1)):
    weights = weights_by_hand(model, image, visible)
    return model.network.head(feature_by_hand(model.network, image, model.experts, weights))


def watch_gradients(monkeypatch):
    """Record each pass of DP-SGD: its positions, its per-sample gradients, and autograd's sum."""
    plain, passes = gradient_clipping._per_image_gradients, []

    def watched(parameters, loss_of, positions):
        whole = {}
        hooks = [
            one.register_hook(partial(whole.__setitem__, at)) for at, one in enumerate(parameters)
        ]
        gradients = plain(parameters, loss_of, positions)
        for hook in hooks:
            hook.remove()
        passes.append((positions, gradients, [whole[at].flatten().clone() for at in sorted(whole)]))
        return gradients

    monkeypatch.setattr(gradient_clipping, "_per_image_gradients", watched)
    return passes
