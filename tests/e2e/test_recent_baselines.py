"""FedRoD, FedALA, FedProto and FedAMP against their definitions, written as plain loops.

Each client trains on one full batch, so the order of its images does not matter.
"""
# Each closure is called within the pass of the loop that makes it.
# ruff: noqa: B023

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import ROOT, TINY, TINY_VIT, command, metrics, outcome, prepare, shared
from timm.models import VisionTransformer
from torch import nn
from torch.nn.functional import cross_entropy, linear

import fl_sim
from fl_sim.methods.registry import create_runner

LR, EPOCHS = 0.1, 2
CLOSE = {"atol": 5e-5, "rtol": 1e-3}
BODY = VisionTransformer(img_size=8, patch_size=4, num_classes=0, **TINY_VIT)
HEAD = ("head.weight", "head.bias")
NAMES = (*BODY.state_dict(), *HEAD)


def feature(w, x):
    return torch.func.functional_call(BODY, {name: w[name] for name in BODY.state_dict()}, (x,))


def head(w, z, prefix="head"):
    return linear(z, w[f"{prefix}.weight"], w[f"{prefix}.bias"])


def step(w, names, loss_of, rate=LR):
    leaves = {name: w[name].detach().requires_grad_() for name in names}
    gradients = torch.autograd.grad(loss_of(w | leaves), list(leaves.values()))
    return w | {name: w[name] - rate * g for name, g in zip(names, gradients, strict=True)}


class Finished:
    """A run, with its clients' images and its initial weights."""

    def __init__(self, tiny, method, arguments="", fraction=0.75):
        given = tiny | {"method": method, "method_args": arguments, "clients": 4, "rounds": 4}
        given |= {"fraction": fraction, "local_epochs": EPOCHS, "batch_size": 100, "lr": LR}
        given |= {"optimizer": "sgd"}
        self.prepared, self.source = prepare(given), np.load(tiny["data"])
        self.summary = fl_sim.run(**given)
        self.clients = list(self.summary["clients"])
        self.rounds = [record["trained"] for record in metrics("run")]
        start = create_runner(self.prepared.plan.job, torch.device("cpu")).model.state_dict()
        self.start = {name: start[name] for name in NAMES}

    def batch(self, client, split="train"):
        indices = self.prepared.data[client][split].indices
        images = torch.from_numpy(self.source["images"][indices]).permute(0, 3, 1, 2) / 127.5 - 1
        return images, torch.from_numpy(self.source["labels"][indices])

    def mean(self, by_client):
        sizes = {client: len(self.batch(client)[1]) for client in by_client}
        return {
            name: sum(w[name] * sizes[c] for c, w in by_client.items()) / sum(sizes.values())
            for name in NAMES
        }

    def assert_predicts(self, logits_of):
        for client in self.clients:
            scored = load_file(f"run/clients/{client}/predictions.safetensors")["logits"]
            expected = logits_of(client, self.batch(client, "test")[0])
            torch.testing.assert_close(scored.log_softmax(1), expected.log_softmax(1), **CLOSE)

    def mean_accuracy(self, logits_of):
        tests = {client: self.batch(client, "test") for client in self.clients}
        hits = [(logits_of(c, x).argmax(1) == y).float().mean() for c, (x, y) in tests.items()]
        return 100 * float(np.mean(hits))


def test_fedrod(tiny):
    run = Finished(tiny, "fedrod")
    common = run.start
    own = {c: {f"p.{n}": common[f"head.{n}"] for n in ("weight", "bias")} for c in run.clients}
    for clients in run.rounds:
        trained = {}
        for client in clients:
            (x, y), w = run.batch(client), common
            log_n = torch.bincount(y, minlength=3).log()
            for _ in range(EPOCHS):
                z = feature(w, x)
                h = head(w, z)
                w = step(w, NAMES, lambda w: cross_entropy(head(w, feature(w, x)) + log_n, y))
                own[client] = step(
                    own[client], list(own[client]), lambda p: cross_entropy(h + head(p, z, "p"), y)
                )
            trained[client] = w
        common = run.mean(trained)

    def generic(_, x):
        return head(common, feature(common, x))

    run.assert_predicts(lambda c, x: generic(c, x) + head(own[c], feature(common, x), "p"))
    logged = run.summary["logged"]
    assert logged == {"eval/generic_accuracy": pytest.approx(run.mean_accuracy(generic))}


def test_fedala(tiny, monkeypatch):
    monkeypatch.setattr("fl_sim.methods.fedala._BATCH_SIZE", 100)
    run = Finished(tiny, "fedala", "share=1,eta=20")
    common, last, times = run.start, {}, dict.fromkeys(run.clients, 0)
    mix = {c: {name: torch.ones_like(common[name]) for name in HEAD} for c in run.clients}

    def adapted(client):
        if not times[client]:
            return common, mix[client]
        (x, y), weights, losses = run.batch(client), mix[client], []

        def mixed(weights):
            return {n: last[client][n] + weights[n] * (common[n] - last[client][n]) for n in HEAD}

        def loss_of(weights):
            return cross_entropy(head(mixed(weights), feature(common, x)), y)

        while not losses or (
            times[client] == 1 and (len(losses) < 11 or np.std(losses[-10:]) >= 0.1)
        ):
            losses.append(loss_of(weights).item())
            weights = {n: t.clamp(0, 1) for n, t in step(weights, HEAD, loss_of, 20).items()}
        return common | mixed(weights), weights

    for clients in run.rounds:
        trained = {}
        for client in clients:
            (x, y), (w, mix[client]) = run.batch(client), adapted(client)
            for _ in range(EPOCHS):
                w = step(w, NAMES, lambda w: cross_entropy(head(w, feature(w, x)), y))
            trained[client] = last[client] = w
            times[client] += 1
        common = run.mean(trained)
    assert min(weights["head.weight"].min() for weights in mix.values()) < 0.5
    run.assert_predicts(lambda c, x: head(adapted(c)[0], feature(common, x)))


@pytest.mark.parametrize("predict", ["head", "prototype"])
def test_fedproto_which_uploads_no_weights(tiny, traffic, predict):
    run = Finished(tiny, "fedproto", f"pull=2,predict={predict}")
    own, prototypes = dict.fromkeys(run.clients, run.start), {}
    for clients in run.rounds:
        features = {label: [] for label in range(3)}
        for client in clients:
            x, y = run.batch(client)

            def loss_of(w):
                z = feature(w, x)
                targets = [
                    prototypes.get(int(k), one.detach()) for k, one in zip(y, z, strict=True)
                ]
                return cross_entropy(head(w, z), y) + 2 * (z - torch.stack(targets)).square().mean()

            for _ in range(EPOCHS):
                own[client] = step(own[client], NAMES, loss_of)
            for label, z in zip(y.tolist(), feature(own[client], x), strict=True):
                features[label].append(z)
        prototypes |= {k: torch.stack(zs).mean(0) for k, zs in features.items() if zs}
    centres = torch.stack([prototypes[label] for label in range(3)])
    torch.testing.assert_close(shared("run")["prototypes"], centres, **CLOSE)

    def nearest(client, x):
        return -(feature(own[client], x)[:, None] - centres).square().mean(2)

    by_head = lambda client, x: head(own[client], feature(own[client], x))  # noqa: E731
    run.assert_predicts(nearest if predict == "prototype" else by_head)
    logged = run.summary["logged"]
    assert logged["eval/prototype_accuracy"] == pytest.approx(run.mean_accuracy(nearest))
    uploaded = {name for one in traffic for up in one.up.values() for name in up}
    assert uploaded == {"prototypes", "prototype_counts"}


@pytest.mark.parametrize(("alpha", "sigma"), [(0.5, 1), (4, 2)])
def test_fedamp_which_sends_as_many_bytes_as_fedavg(tiny, alpha, sigma):
    run = Finished(tiny, "fedamp", f"alpha={alpha},sigma={sigma},pull={3 * alpha}")
    own, mixtures, common = dict.fromkeys(run.clients, run.start), {}, run.start

    def distance(one, other):
        return sum((one[name] - other[name]).square().sum() for name in NAMES)

    for clients in run.rounds:
        for client in clients:
            (x, y), u = run.batch(client), mixtures.get(client, common)
            for _ in range(EPOCHS):
                own[client] = step(
                    own[client],
                    NAMES,
                    lambda w: cross_entropy(head(w, feature(w, x)), y) + 3 / 2 * distance(w, u),
                )
        common = run.mean({client: own[client] for client in clients})
        pairs = {(i, j): distance(own[i], own[j]) for i in clients for j in clients if i != j}
        scale = sigma * np.median(list(pairs.values()))
        for i in clients:
            xi = {j: alpha / sigma * np.exp(-float(pairs[i, j]) / scale) for j in clients if j != i}
            xi = {j: weight / max(1, sum(xi.values())) for j, weight in xi.items()}
            xi[i] = 1 - sum(xi.values())
            mixtures[i] = {n: sum(weight * own[j][n] for j, weight in xi.items()) for n in NAMES}
    run.assert_predicts(lambda client, x: head(own[client], feature(own[client], x)))
    same = tiny | {"method": "fedavg", "clients": 4, "rounds": 4, "fraction": 0.75, "out": "fedavg"}
    fedavg = fl_sim.run(**same)
    for key in ("bytes_up", "bytes_down", "bytes_down_training"):
        assert run.summary[key] == fedavg[key]


def write_two_kinds(clients=8, train=24, test=100):
    """Write clients of two kinds, which give the same four faint patterns different labels."""
    rng, owners = np.random.default_rng(0), np.repeat(np.arange(clients), train + test)
    labels = np.arange(len(owners)) % 4
    patterns = rng.choice([-7, 7], (4, 8, 8, 3))
    pixels = rng.normal(128 + patterns[(labels + owners % 2) % 4], 40)
    np.savez("kinds.npz", images=pixels.clip(0, 255).astype(np.uint8), labels=labels)
    splits = np.tile(["train"] * train + ["test"] * test, clients)
    rows = [f"{i},c{owners[i]},{splits[i]}" for i in range(len(owners))]
    Path("kinds.csv").write_text("\n".join(["index,client,split", *rows]))
    return {"data": "kinds.npz", "partition": "kinds.csv"}


def perceptron(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, classes))


@pytest.mark.long
def test_on_clients_of_two_kinds_fedamp_beats_local_and_fedavg():
    given = TINY | write_two_kinds() | {"model": perceptron, "model_args": {}, "batch_size": 24}
    given |= {"rounds": 20, "eval_every": 20, "local_epochs": 5, "optimizer": "sgd", "lr": 0.2}
    accuracy = {
        method: fl_sim.run(**given, method=method, out=method)["accuracy_mean"]
        for method in ("fedamp", "local", "fedavg")
    }
    assert accuracy["fedamp"] > max(accuracy["local"], accuracy["fedavg"]) + 2


@pytest.mark.parametrize("name", ["FedRoD", "FedALA", "FedProto", "FedAMP"])
def test_a_users_copy_gives_the_same_run_and_real_sites_give_its_bits(name, sites, monkeypatch):
    method = name.lower()
    shutil.copy(ROOT / f"fl_sim/methods/{method}.py", f"my_{method}.py")
    monkeypatch.syspath_prepend(Path.cwd())
    given = TINY | {"rounds": 3, "data": "data", "partition": "domain"}
    built_in = fl_sim.run(**given, method=method, out="built-in")
    copied = fl_sim.run(**given, method=f"my_{method}:{name}", out="copied")
    assert outcome("copied")["tensors"] == outcome("built-in")["tensors"]
    assert copied["clients"] == built_in["clients"]
    sites.train(method=method, rounds=3, out="real")
    assert outcome("real", states=False) == outcome("built-in", states=False)
    assert command("export", "built-in", "--client", "a", "--out", "simulated")[0] == 0
    assert command("export", "a", "--out", "at-home")[0] == 0
    ours, theirs = (load_file(f"{out}/model.safetensors") for out in ("simulated", "at-home"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert set(ours) == set(NAMES)


def test_a_site_with_min_count_sends_no_small_classs_prototype_and_no_logged_value(sites):
    sites.restrict("a", min_count=2)
    sites.train(method="fedrod", out="rod")
    sent = [Path(site, "sent.jsonl").read_text() for site in "ab"]
    assert ["generic_accuracy" in text for text in sent] == [False, True]
    for file in sorted(Path("data/a/bar").iterdir())[3:]:
        file.unlink()
    sites.restrict("a", min_count=4)
    with pytest.raises(fl_sim.InputError, match="fedproto sends each class's count"):
        sites.train(method="fedproto", out="proto")
