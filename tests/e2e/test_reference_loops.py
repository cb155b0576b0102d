"""Each method against its definition, written out here as a plain loop on timm's own ViT.

Each client trains on one full batch, so the order of its images does not matter.
"""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import TINY_VIT, command, metrics, prepare, private, shared
from timm.models import VisionTransformer
from torch.func import functional_call
from torch.nn.functional import cross_entropy, linear

import fl_sim
from fl_sim.methods.registry import create_runner

LR, EPOCHS, ROUNDS = 0.1, 2, 3
VIT = VisionTransformer(img_size=8, patch_size=4, num_classes=3, **TINY_VIT)
NAMES = list(VIT.state_dict())
HEAD = ["head.weight", "head.bias"]
BODY = [name for name in NAMES if name not in HEAD]


def logits(w, x):
    """With FedPerfix's additive prefixes, if `w` has adapters."""

    def add_prefixes(at):
        def hook(_, inputs, qkv):
            z = inputs[0]
            if f"{at}.down.weight" in w:
                z = torch.tanh(linear(z, w[f"{at}.down.weight"], w[f"{at}.down.bias"]))
                prefixes = linear(z, w[f"{at}.up.weight"], w[f"{at}.up.bias"])
            elif f"{at}.weight" in w:
                prefixes = linear(z, w[f"{at}.weight"], w[f"{at}.bias"])
            else:
                return qkv
            return qkv + torch.cat([torch.zeros_like(inputs[0]), 1.5 * prefixes], dim=-1)

        return hook

    hooks = [
        b.attn.qkv.register_forward_hook(add_prefixes(f"blocks.{i}.attn.adapter"))
        for i, b in enumerate(VIT.blocks)
    ]
    result = functional_call(VIT, {name: w[name] for name in NAMES}, (x,))
    for hook in hooks:
        hook.remove()
    return result


def gradient(w, batch):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in w.items()}
    slopes = torch.autograd.grad(
        cross_entropy(logits(leaves, batch[0]), batch[1]), list(leaves.values())
    )
    return dict(zip(leaves, slopes, strict=True))


def descend(w, batch, names=None, steps=EPOCHS):
    for _ in range(steps):
        g = gradient(w, batch)
        w = w | {name: w[name] - LR * g[name] for name in names or w}
    return w


def own(w):
    return {name: w[f"personal.{name}"] for name in NAMES}


def mixture(w):
    return {name: w["alpha"] * own(w)[name] + (1 - w["alpha"]) * w[name] for name in NAMES}


def apfl(w, batch):
    for _ in range(EPOCHS):
        alpha, v, g = w["alpha"], own(w), gradient(mixture(w), batch)
        toward_v = sum(((v[name] - w[name]) * g[name]).sum() for name in NAMES)
        w = (
            descend({name: w[name] for name in NAMES}, batch, steps=1)
            | {f"personal.{name}": v[name] - LR * alpha * g[name] for name in NAMES}
            | {"alpha": (alpha - LR * toward_v).clamp(0, 1)}
        )
    return w


def apfl_apart(w, batch):
    w = (
        w
        | descend({n: w[n] for n in NAMES}, batch)
        | {f"personal.{n}": t for n, t in descend(own(w), batch).items()}
    )
    return w | {f"personal.{name}": tensor for name, tensor in mixture(w).items()}


def ditto(w, batch):
    v = own(w)
    for _ in range(EPOCHS):
        g = gradient(v, batch)
        v = {name: v[name] - LR * (g[name] + 0.7 * (v[name] - w[name])) for name in NAMES}
    return descend({name: w[name] for name in NAMES}, batch) | {
        f"personal.{n}": t for n, t in v.items()
    }


def fedprox(w, batch):
    v = w
    for _ in range(EPOCHS):
        g = gradient(v, batch)
        v = {name: v[name] - LR * (g[name] + 0.7 * (v[name] - w[name])) for name in NAMES}
    return v


def per_fedavg(w, batch):
    g = gradient(descend(w, batch, steps=1), batch)  # the two epochs are one pair of batches
    return {name: w[name] - 0.03 * g[name] for name in w}


def fedrep(w, batch):
    return descend(descend(w, batch, HEAD, steps=3), batch, BODY)


def prefix_only(w, batch):
    return descend(w, batch, [*HEAD, "norm.weight", "norm.bias", *(n for n in w if "adapter" in n)])


def unchanged(w, _):
    return w


# The method, its arguments, the parts that stay private, a round of training, the evaluated model.
RULES = [
    ("fedavg", "", "", descend, unchanged),
    ("fedprox", "mu=0.7", "", fedprox, unchanged),
    ("local", "", "cls_token pos_embed patch_embed blocks norm head", descend, unchanged),
    ("fedbn", "", "norm1 norm2 norm", descend, unchanged),
    ("vanilla-attention", "", "attn head", descend, unchanged),
    ("partial", "layers=mlp", "mlp", descend, unchanged),
    ("fedrep", "head_epochs=3", "head", fedrep, unchanged),
    ("fedrep", "joint=true", "head", descend, unchanged),
    ("fedavg-ft", "finetune_epochs=3", "", descend, lambda w, b: descend(w, b, steps=3)),
    (
        "fedbabu",
        "finetune_steps=1",
        "",
        lambda w, b: descend(w, b, BODY),
        lambda w, b: descend(w, b, HEAD, 1),
    ),
    (
        "fedbabu",
        "finetune=all",
        "",
        lambda w, b: descend(w, b, BODY),
        lambda w, b: descend(w, b, steps=1),
    ),
    ("per-fedavg", "beta=0.03", "", per_fedavg, lambda w, b: descend(w, b, steps=1)),
    ("apfl", "apart=false", "personal alpha", apfl, lambda w, _: mixture(w)),
    ("apfl", "", "personal alpha", apfl_apart, lambda w, _: own(w)),
    ("ditto", "pull=0.7", "personal", ditto, lambda w, _: own(w)),
    ("fedperfix", "hidden=4", "adapter norm head", descend, unchanged),
    ("fedperfix", "hidden=4,depth=1", "adapter norm head", descend, unchanged),
    ("fedperfix-free-prefix", "", "adapter norm head", descend, unchanged),
    ("fedperfix-prefix-only", "hidden=4", "norm head", prefix_only, unchanged),
    ("linear-probe", "", "", lambda w, b: descend(w, b, HEAD), unchanged),
]


@pytest.mark.parametrize(
    ("method", "arguments", "kept", "train", "evaluated"),
    RULES,
    ids=[f"{r[0]} {r[1]}" for r in RULES],
)
def test_a_run_equals_the_plain_reference_loop(tiny, method, arguments, kept, train, evaluated):
    settings = tiny | {
        "method": method,
        "method_args": arguments,
        "partition": "dirichlet",
        "clients": 4,
        "fraction": 0.5,
        "rounds": ROUNDS,
        "local_epochs": EPOCHS,
        "batch_size": 100,
        "optimizer": "sgd",
        "lr": LR,
    }
    prepared, source = prepare(settings), np.load(tiny["data"])
    summary = fl_sim.run(**settings)

    def batch(client, split):
        indices = prepared.data[client][split].indices
        images = torch.from_numpy(source["images"][indices]).permute(0, 3, 1, 2) / 127.5 - 1
        return images, torch.from_numpy(source["labels"][indices])

    start = create_runner(prepared.plan.job, torch.device("cpu")).model.state_dict()
    stays = [name for name in start if set(kept.split()) & set(name.split("."))]
    common = {name: tensor for name, tensor in start.items() if name not in stays}
    held = {client: {name: start[name] for name in stays} for client in summary["clients"]}
    for record in metrics(tiny["out"]):
        trained = {
            client: train(common | held[client], batch(client, "train"))
            for client in record["trained"]
        }
        sizes = {client: len(batch(client, "train")[1]) for client in trained}
        common = {
            name: sum(w[name] * sizes[c] for c, w in trained.items()) / sum(sizes.values())
            for name in common
        }
        held |= {client: {name: w[name] for name in stays} for client, w in trained.items()}

    close = {"atol": 2e-5, "rtol": 1e-4}
    for name, tensor in shared(tiny["out"]).items():
        torch.testing.assert_close(tensor, common[name], **close)
    for client, figures in summary["clients"].items():
        for name, tensor in private(tiny["out"], client).items():
            torch.testing.assert_close(tensor, held[client][name], **close)
        images, labels = batch(client, "test")
        expected = logits(evaluated(common | held[client], batch(client, "train")), images)
        scored = load_file(f"{tiny['out']}/clients/{client}/predictions.safetensors")["logits"]
        torch.testing.assert_close(scored, expected, **close)
        assert figures["accuracy"] == pytest.approx(
            100 * (expected.argmax(1) == labels).float().mean().item()
        )


def test_apfl_keeps_alpha_between_0_and_1_and_fixed_on_request(tiny, tmp_path):
    fast = tiny | {"method": "apfl", "optimizer": "sgd", "lr": 0.5, "rounds": 1}
    fl_sim.run(**fast, method_args="alpha=1,apart=false")
    alphas = [private(tiny["out"], client)["alpha"].item() for client in ("c00", "c01", "c02")]
    assert all(0 <= alpha <= 1 for alpha in alphas)
    assert 1 in alphas  # the private model fits best, which pushes alpha up
    fl_sim.run(**fast | {"out": tmp_path / "fixed"}, method_args="adaptive=false,apart=false")
    assert private(tmp_path / "fixed", "c00")["alpha"].item() == 0.25


def test_scaffold_equals_the_plain_reference_loop(tiny):
    settings = tiny | {"method": "scaffold", "clients": 4, "fraction": 0.5, "rounds": 4}
    settings |= {"local_epochs": EPOCHS, "batch_size": 100, "lr": LR}
    prepared, source = prepare(settings), np.load(tiny["data"])
    fl_sim.run(**settings)
    w = {name: torch.from_numpy(prepared.initial[name]) for name in NAMES}
    c = {name: torch.zeros_like(tensor) for name, tensor in w.items()}
    controls = dict.fromkeys(prepared.plan.split_sizes, c)
    for record in metrics("run"):
        trained, sizes, next_c = {}, {}, c
        for client in record["trained"]:
            indices, v, c_i = prepared.data[client]["train"].indices, w, controls[client]
            images = torch.from_numpy(source["images"][indices]).permute(0, 3, 1, 2) / 127.5 - 1
            for _ in range(EPOCHS):
                g = gradient(v, (images, torch.from_numpy(source["labels"][indices])))
                v = {n: v[n] - LR * (g[n] - c_i[n] + c[n]) for n in NAMES}
            controls[client] = {n: c_i[n] - c[n] + (w[n] - v[n]) / (EPOCHS * LR) for n in NAMES}
            next_c = {n: next_c[n] + (controls[client][n] - c_i[n]) / 4 for n in NAMES}
            trained[client], sizes[client] = v, len(indices)
        total, c = sum(sizes.values()), next_c
        w = {n: sum(v[n] * sizes[client] for client, v in trained.items()) / total for n in NAMES}

    expected = w | {"control": torch.cat([c[name].flatten() for name in NAMES])}
    torch.testing.assert_close(shared("run"), expected, atol=2e-5, rtol=1e-4)
    assert expected["control"].abs().max() > 0.01


def test_scaffolds_control_variates_keep_their_own_rule_and_stay_out_of_its_model(tiny):
    settings = tiny | {"method": "scaffold", "rounds": 1}
    for aggregator in ("mean", "fedadam"):
        fl_sim.run(**settings | {"out": aggregator}, aggregator=aggregator)
    assert torch.equal(shared("mean")["control"], shared("fedadam")["control"])
    assert not torch.equal(shared("mean")["head.bias"], shared("fedadam")["head.bias"])
    assert command("export", "mean", "--out", "model")[0] == 0
    assert set(load_file("model/model.safetensors")) == set(NAMES)
    with pytest.raises(fl_sim.InputError, match="needs optimizer = sgd"):
        fl_sim.run(**settings, optimizer="adamw")


def test_prefix_only_sends_the_adapters_alone(tiny, traffic):
    fl_sim.run(**tiny, method="fedperfix-prefix-only")
    adapters = {
        f"blocks.{block}.attn.adapter.{layer}.{kind}"
        for block in (0, 1)
        for layer in ("down", "up")
        for kind in ("weight", "bias")
    }
    trained = [one for one in traffic if one.kind == "train"]
    assert len(trained) == 2
    for one in trained:
        assert set(one.down) == adapters
        assert [set(up) for up in one.up.values()] == [adapters] * 3
    assert not np.array_equal(*(one.down["blocks.0.attn.adapter.up.weight"] for one in trained))
