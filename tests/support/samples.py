"""Generated data, small settings, and ways to run the product and read what it wrote."""

import contextlib
import csv
import html
import io
import json
import logging
import re
import shlex
import sys
from pathlib import Path
from unittest.mock import ANY
from urllib.parse import unquote

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.special import log_softmax

import fl_sim
from fl_sim import cli
from fl_sim.deployment.kits import SiteKit
from fl_sim.engines.processes import free_port
from fl_sim.models.factory import create_network
from fl_sim.runs.folder import RunFolder
from fl_sim.settings.fields import validate
from fl_sim.settings.files import with_presets

ROOT = Path(__file__).parents[2]
FL_SIM = [sys.executable, "-m", "fl_sim"]
CLASSES = ("bar", "dot", "ring")
DOMAINS = ("art", "photo", "sketch", "toon")
TINY_VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2}
TINY_RESNET = {"model": "test_resnet", "model_args": {}, "image_size": 16}
TINY = {
    "model_args": TINY_VIT,
    "engine": "inline",
    "device": "cpu",
    "rounds": 2,
    "local_epochs": 1,
    "batch_size": 8,
    "lr": 0.01,
}
A2XP_ARGS = {"head_rounds": 2, "expert_steps": 3, "expert_lr": 1.0, "embedder": "test_resnet"}
TINY_A2XP = {**TINY, "method": "a2xp", "method_args": A2XP_ARGS, "target": "toon"}
PREFIX_ARGS = {"form": "prefix", "hidden": 4, "expert_steps": 3, "expert_lr": 0.03}


def picture(label, rng, side=8):
    """Noise, with a bright band whose row tells the class."""
    pixels = rng.integers(0, 120, (side, side, 3), np.uint8)
    pixels[2 * label : 2 * label + 2] += 120
    return pixels


def write_npz(path, count=96, classes=3, side=8, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    np.savez(path, images=np.stack([picture(label, rng, side) for label in labels]), labels=labels)
    return path


def write_classes(root, each=8, seed=0, classes=CLASSES, side=8):
    rng = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(each):
            Image.fromarray(picture(label, rng, side)).save(root / name / f"{number}.png")
    return root


def write_domains(root, names=DOMAINS, **options):
    for seed, name in enumerate(names):
        write_classes(root / name, seed=seed, **options)
    return root


def flags(settings):
    def text(value):
        return (
            ",".join(f"{k}={v}" for k, v in value.items())
            if isinstance(value, dict)
            else str(value)
        )

    return [
        word
        for key, value in settings.items()
        for word in (f"--{key.replace('_', '-')}", text(value))
    ]


def command(*words):
    """Run `fl-sim` in this process: its status, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    logger = logging.getLogger("fl_sim")
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = cli.main([str(word) for word in words])
        finally:
            logger.handlers, logger.propagate = [], True
    return status, out.getvalue(), err.getvalue()


def resolved(settings):
    from fl_sim.runs.plan.defaults import resolve

    return resolve(validate(with_presets(settings, Path.cwd())))


def prepare(settings):
    from fl_sim.runs.plan.planning import plan_simulation

    return plan_simulation(resolved(settings))


def split_of(**settings):
    from fl_sim.runs.plan.splitting import split_data

    return split_data(resolved(settings))


def shared(out):
    return load_file(Path(out) / "shared.safetensors")


def private(out, client):
    states = list(RunFolder(Path(out)).client(client).glob("state-*.safetensors"))
    assert len(states) <= 1
    return {name: tensor.clone() for name, tensor in load_file(states[0]).items()} if states else {}


def metrics(out):
    return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


def outcome(out, states=True):
    """All that must be equal, to the bit, between two ways of doing one run."""
    summary = json.loads((Path(out) / "summary.json").read_text())
    state = RunFolder(Path(out)).read_state()
    if state.plan.settings.federation:  # it comes from the histograms, which are compared instead
        summary["overall"]["auc"] = ANY
    tensors = {"shared": shared(out)} | {
        name: private(out, name) for name in summary["clients"] if states
    }
    return {
        "tensors": {
            owner: {k: v.numpy().tobytes() for k, v in held.items()}
            for owner, held in tensors.items()
        },
        "metrics": [{**record, "seconds": None} for record in metrics(out)],
        "summary": {**summary, "seconds": None},
        "totals": state.checkpoint.totals,
    }


def assert_close_to_the_cpu_at_fp32(settings, tolerance, **change):
    settings = settings | {"optimizer": "sgd"}
    fl_sim.run(**settings | {"out": "plain"})
    assert not fl_sim.run(**settings | change)["left_out"]
    if settings.get("method") == "closed-form":  # it inverts a covariance, which magnifies rounding
        compared = [shared(out) for out in ("run", "plain")]
        means = [one["closed_form.sums"] / one["closed_form.counts"][:, None] for one in compared]
        torch.testing.assert_close(*means, atol=tolerance, rtol=0)
        return [one.tolist() for one in means]
    torch.testing.assert_close(shared("run"), shared("plain"), atol=tolerance, rtol=0)
    losses = [[record["train_loss"] for record in metrics(out)] for out in ("run", "plain")]
    assert losses[0] == pytest.approx(losses[1], abs=tolerance)
    return losses


def doubts(summary):
    """Its warnings, apart from those that a tiny model earns by being of little use."""
    return [one for one in summary["warnings"] if not re.search("predicts|always guessing", one)]


def write_patients(root, patients=48, sites=("a", "b"), shuffled=False):
    """A manifest of two classes that overlap, with three images for each patient."""
    rng, rows = np.random.default_rng(0), ["path,label,client,group"]
    root.mkdir(parents=True)
    for patient in range(patients):
        label, site = patient % 2, sites[patient // 2 % len(sites)]
        name = ("ill", "well")[rng.integers(2) if shuffled else label]
        for view in range(3):
            pixels = rng.normal(110, 30, (8, 8, 3))
            pixels[..., 0] += rng.normal(30 * label, 15)
            file = f"p{patient}-{view}.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / file)
            rows.append(f"{file},{name},{site},p{patient}")
    (root / "scans.csv").write_text("\n".join(rows) + "\n")
    return str(root / "scans.csv")


def write_tiny_weights(path):
    """Random ones for TINY_VIT, to stand for pretrained weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(create_network("vit_mini", TINY_VIT, 2, 8).state_dict(), path)
    return str(path)


def read_csv(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text())))


def page_text(path):
    return html.unescape(re.sub(r"<[^>]+>", " ", Path(path).read_text()))


def broken_links(path):
    """Those of a page that lead to no file and no section."""
    page = Path(path).read_text()
    links = [unquote(html.unescape(one)) for one in re.findall(r'<a href="([^"]*)"', page)]
    assert links
    return [
        link
        for link in links
        if not (
            f'id="{link[1:]}"' in page if link[0] == "#" else (Path(path).parent / link).is_file()
        )
    ]


def suggested(text):
    """The first flags that a message offers, as settings."""
    words = shlex.split(re.search(r"`(--[^`]+)`", str(text))[1])
    return {
        key[2:].replace("-", "_"): one for key, one in zip(words[::2], words[1::2], strict=True)
    }


def as_read(split, *columns):
    """By each image's path: its class or findings, and its values in the columns."""
    rows = {}
    for one in (one for data in split.clients.values() for one in data.values()):
        multi = split.settings.task == "multi-label"
        labels = one.label_matrix(split.classes) if multi else one.labels(split.classes)
        for index, label in zip(one.indices, labels, strict=True):
            name = "|".join(np.array(split.classes)[label > 0]) if multi else split.classes[label]
            further = [one.cache.columns[column][index] for column in columns]
            rows[one.cache.describe(index)] = (name, *further) if columns else name
    return rows


def write_picture(path, label=0):
    """A different one for each path."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(str(path).encode()))
    Image.fromarray(picture(label, rng)).save(path, "PNG")


def run_config(settings):
    words = flags({key: value for key, value in settings.items() if key != "engine"})
    return " ".join(
        f'{key[2:]}="{value}"' for key, value in zip(words[::2], words[1::2], strict=True)
    )


def scored(client, out="run"):
    return log_softmax(
        load_file(f"{out}/clients/{client}/predictions.safetensors")["logits"], axis=1
    )


def provision(out="kits", sites="a,b", port=9000):
    assert (
        command("provision", "--host", "127.0.0.1", "--port", port, "--sites", sites, "--out", out)[
            0
        ]
        == 0
    )
    return Path(out).absolute()


def kit(host="127.0.0.1"):
    command("provision", "--host", host, "--port", free_port(), "--sites", "a", "--out", "kits")
    return SiteKit(Path("kits/a").absolute())


def table(header, rows, name="labels.csv", separator=","):
    """Write a table whose first cells name images, and those images."""
    for row in rows:
        write_picture(row[0])
    lines = [header] * bool(header) + [separator.join(map(str, row)) for row in rows]
    Path(name).write_text("\n".join(lines), encoding="utf-8")
    return name


def said(split):
    return "\n".join(split.warnings + split.notes)
