"""Whatever an operator sends, one more patient changes only the sums that get noise."""

import hashlib
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hostile import Operator, phases, weights_for, write_site
from PIL import Image
from samples import picture
from volumes import save_nifti

from fl_sim.data.augmentation import _draw_shifts
from fl_sim.data.partitions.holdout import hash_split
from fl_sim.data.partitions.samples import SPLIT_NAMES
from fl_sim.privacy.gaussian import add_noise
from fl_sim.privacy.keys import Keyring
from fl_sim.privacy.secure_random import Stream
from fl_sim.training.bag_loader import BagLoader

TASKS = ("single-label", "segmentation")
"""As a kind of patient, each of these means one who has volumes."""
POLICY = {"epsilon": 10**6}
NOISE_IN = ("aggregation.dp_ridge", "training.gradient_clipping", "metrics.noised_tables")
METHODS = [
    {"method": "closed-form"},
    {"method": "closed-form", "scope": "alone"},
    {"method": "closed-form", "secure_aggregation": True},
    {"method": "linear-probe"},
    {"method": "fedavg", "secure_aggregation": True},
    {"method": "fedrep"},
    {"method": "lora", "head_init": "closed-form"},
    {"method": "fedperfix", "method_args": {"hidden": 2}},
]
SETTINGS = {
    "rounds": [1, 2],
    "clip": [1e-4, 1, 1e4],
    "lr": [1e-3, 1, 1e30],
    "bit_depth": [8, 16],
    "image_size": [8, 16],
    "test_fraction": [0.01, 0.25, 0.8],
    "patience": [None, 1],
    "select_by": ["accuracy", "auc", "balanced-accuracy"],
    "augment": ["none", "crop-flip"],
    "precision": ["fp32", "bf16"],
    "keep_splits": [False, True],
    "seed": [0, 1],
}
ODD_SETTINGS = [
    {"subset": 0.5},
    {"min_samples": 14},
    {"classes": ("ill", "rare")},
    {"task": "multi-label"},
    {"batch_size": 2},
]
PATIENTS = ["plain", "damaged", "damaged later", "16 bits", "huge", "unknown label"]


class Coupling:
    """The second site's noise is whatever gives it the first site's noised sums.

    Differential privacy rests on two things: that noise differs little, and all else is the same.
    """

    def __init__(self, monkeypatch):
        self.draws, self.shifts, self.follows = [], [], False
        for module in NOISE_IN:
            monkeypatch.setattr(f"fl_sim.{module}.add_noise", self.add_noise)
        monkeypatch.setattr("fl_sim.training.trainer.sample_units", self.sample_units)
        monkeypatch.setattr(
            "fl_sim.site.privacy_budget.sizes_source", lambda *_: "as they were stored"
        )
        for module in ("privacy.secure_aggregation", "site.privacy_budget"):
            monkeypatch.setattr(f"fl_sim.{module}.os", SimpleNamespace(urandom=bytes))
        monkeypatch.setattr(
            "fl_sim.data.augmentation._draw_shifts",
            lambda shape, kind, _: _draw_shifts(shape, kind, np.random.default_rng(0)),
        )

    def add_noise(self, values, deviation, sensitivity, _):
        if not self.follows:
            stream = Stream(len(self.draws).to_bytes(32))
            self.draws.append((values, add_noise(values, deviation, sensitivity, stream)))
            return self.draws[-1][1]
        theirs, noised = self.draws.pop(0)
        self.shifts.append((values - theirs, deviation))
        return noised

    def sample_units(self, dp_sgd, steps):
        """The added unit comes last, so every other is drawn as it is on the first site."""
        for _ in range(steps):
            dp_sgd.count_step()
            chances = np.random.default_rng(dp_sgd.steps_taken).random(100)
            yield np.flatnonzero(chances[dp_sgd.units] < dp_sgd.cost.rate)


def add_patient(operator, manifest, split, kind, grouped):
    """Write a manifest with one more patient, who falls in the wanted split."""
    seed, folder = operator.state.keyring("a").split_seed(), manifest.parent
    label = "rare" if kind == "unknown label" else "ill"
    for attempt in range(200):
        names = [f"zz{view}.png" for view in range(3 if grouped else 1)]
        for view, name in enumerate(names):
            pixels = picture(view % 2, np.random.default_rng([attempt, view]))
            image = Image.fromarray(pixels)
            if kind == "16 bits":
                image = Image.fromarray(pixels[..., 0].astype(np.uint16) * 257)
            (image.resize((300, 40)) if kind == "huge" else image).save(folder / name)
        key = (
            f"zz{attempt}" if grouped else hashlib.sha256((folder / name).read_bytes()).hexdigest()
        )
        if SPLIT_NAMES[hash_split([key], seed, 0.25, 0.15)[0]] == split:
            break
    rows = [f"{name},{label}" + (f",{key}" if grouped else "") for name in names]
    (folder / "more.csv").write_text(manifest.read_text() + "\n".join(rows) + "\n")
    return folder / "more.csv", folder / names[0]


def add_volumes(operator, manifest, split):
    """Write a manifest with one more patient, who has two volumes."""
    seed = operator.state.keyring("a").split_seed()
    keys = (f"zz{attempt}" for attempt in range(200))
    key = next(one for one in keys if SPLIT_NAMES[hash_split([one], seed, 0.25, 0.15)[0]] == split)
    rows = "".join(volume_row(number, key) for number in (100, 101))
    (more := manifest.with_name("more.csv")).write_text(manifest.read_text() + rows)
    return more


def volume_row(number, patient):
    values = np.random.default_rng(number).integers(0, 255, (8, 8, 3 + number % 8), np.uint8)
    save_nifti(f"scans/{number}.nii", values, np.eye(4))
    save_nifti(f"scans/{number}_mask.nii", (values > 200).astype(np.uint8), np.eye(4))
    return f"{number}.nii,{number}_mask.nii,{number % 2},{patient}\n"


def neighbours(split, kind, grouped, patients):
    if kind in TASKS:
        rows = "".join(volume_row(number, number) for number in range(patients))
        (manifest := Path("scans/all.csv").absolute()).write_text(f"path,mask,label,group\n{rows}")
        terms = POLICY | {"task": kind, "classes": ["0", "1"]}
    else:
        manifest = write_site("scans", patients, grouped)
        terms = POLICY | {"classes": ["ill", "well"]}
    first = Operator(manifest, "first", **terms)
    Path("first/keys/split.key").write_bytes(bytes(32))
    peers = {name: Keyring(Path(name), name) for name in "bc"}
    first.state.keyring("a").pin({name: one.fingerprint for name, one in peers.items()}, False)
    asked = {"method": "fedavg", "task": first.task, "classes": tuple(terms["classes"])}
    first.join(epsilon=20, **asked)
    shutil.copytree("first", "second")
    if kind in TASKS:
        more = add_volumes(first, manifest, split)
    else:
        more, file = add_patient(first, manifest, split, kind, grouped)
    if kind == "damaged":
        file.write_bytes(file.read_bytes()[:40])
    second = Operator(more, "second", **terms)
    second.ask("describe", second.draft(**asked))  # so that it has listed its images
    if kind == "damaged later":
        file.write_bytes(b"no image")
    return first, second, peers


def charged(operator):
    """Add up 1/σ² over each split's steps, by the ledger."""
    totals = Counter()
    for account in operator.state.read_ledger().runs.values():
        for split, mechanisms in account.used.items():
            totals[split] += sum(one.steps / one.noise**2 for one in mechanisms)
    return totals


def random_run(rng, method):
    given = {key: options[rng.integers(len(options))] for key, options in SETTINGS.items()}
    if rng.random() < 0.3:
        given |= ODD_SETTINGS[rng.integers(len(ODD_SETTINGS))]
    sites = ("a", "b", "c") if method.get("secure_aggregation") else ("a",)
    return given | method | {"sites": sites, "epsilon": 20}


def random_tasks(rng, job):
    rounds = [name for name, phase in phases(job).items() for _ in range(phase.rounds)]
    kinds = rng.choice(["train", "evaluate", "reserve", "finish"], 5, p=[0.45, 0.4, 0.05, 0.1])
    for kind in ["train", *kinds.tolist(), "evaluate"]:
        number = int(rng.integers(len(rounds))) + 1
        scale = rng.choice([0, 0.1, 1, 30, 1e19, np.nan], p=[0.1, 0.3, 0.2, 0.2, 0.15, 0.05])
        phase = rounds[number - 1]
        yield {
            "kind": kind,
            "weights": weights_for(job, phase, scale, int(rng.integers(2))),
            "number": number if rng.random() < 0.95 else 999,
            "phase": phase,
            "final": bool(rng.random() < 0.7),
        }


def compare_sites(split, kind, grouped, patients, methods, seed, monkeypatch):
    coupling, rng = Coupling(monkeypatch), np.random.default_rng(seed)
    first, second, peers = neighbours(split, kind, grouped, patients)
    seen = Counter()

    def ask_both(job, **task):
        before = charged(second)
        coupling.follows, coupling.shifts = False, []
        report, upload = first.ask(job=job, **task)
        coupling.follows = True
        other_report, other_upload = second.ask(job=job, **task)
        assert (other_report, coupling.draws) == (report, [])
        assert {k: v.tobytes() for k, v in other_upload.items()} == {
            k: v.tobytes() for k, v in upload.items()
        }
        shares = len(job.clients) if task.get("phase") == "closed-form" else 1
        paid = (charged(second) - before)[split] * (shares if task["kind"] == "train" else 1)
        moved = sum(np.sum((shift / deviation) ** 2) for shift, deviation in coupling.shifts)
        # A score that the run cannot pay for is noised too, and then never sent.
        if upload or split in (report["evaluation"] or {}).get("noised", ()):
            assert moved <= paid * (1 + 1e-6) + 1e-12
            seen["moved"] += moved > 0
        for shift, _ in coupling.shifts if task["kind"] == "train" else ():
            bound = 2**0.5 if task["phase"] == "closed-form" else job.settings.clip
            assert np.linalg.norm(shift) <= bound * (1 + 1e-6)
        seen["failed" if report["error"] else "uploaded" if upload else "answered"] += 1
        return report

    for method in methods:
        draft = first.draft(**random_run(rng, method))
        ask_both(draft, kind="describe")
        job = first.begun(draft, ask_both(draft, kind="join"), noise=2)
        offers = {name: keys.offer(job, Path(name, job.run_id)) for name, keys in peers.items()}
        for site in (first, second):  # a run's key for its masks is one of the secrets
            site.state.run(job.run_id).mkdir(parents=True)
            (site.state.run(job.run_id) / "exchange.key").write_bytes(bytes(32))
        for task in random_tasks(rng, job):
            ask_both(job, offers=offers, **task)
    return seen


@pytest.mark.parametrize("split", SPLIT_NAMES)
@pytest.mark.long
def test_one_more_patient_changes_nothing_but_noised_sums_and_those_within_their_charge(
    split, monkeypatch
):
    seen = compare_sites(split, "plain", True, 9, METHODS, SPLIT_NAMES.index(split), monkeypatch)
    assert min(seen[outcome] for outcome in ("moved", "uploaded", "answered", "failed")) >= 3


@pytest.mark.long
@pytest.mark.parametrize("split", SPLIT_NAMES)
@pytest.mark.parametrize("kind", PATIENTS)
def test_nor_does_an_odd_or_unreadable_one_even_in_a_split_that_is_otherwise_empty(
    split, kind, monkeypatch
):
    seed = 3 * PATIENTS.index(kind) + SPLIT_NAMES.index(split)
    methods = [METHODS[(seed + 3 * step) % len(METHODS)] for step in range(4)]
    grouped, patients = seed % 2 == 0, (2, 9)[seed // 2 % 2]
    seen = compare_sites(split, kind, grouped, patients, methods, 10 + seed, monkeypatch)
    assert seen["uploaded"] and seen["answered"]


@pytest.mark.long
@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("task", TASKS)
def test_nor_does_one_with_volumes_whether_they_are_classified_or_segmented(
    split, task, monkeypatch
):
    # The two sites draw alike only if no bag's sample depends on the bags before it.
    monkeypatch.setattr(
        BagLoader, "_sampled", lambda loader, bag, most, _: loader._members(bag)[:most]
    )
    common = {"task": task, "classes": ("0", "1"), "augment": "none", "axes": "coronal"}
    common |= {"select_by": "dice" if task == "segmentation" else "auc", "lr": 1e-3}
    methods = [common | {"method": name} for name in ("fedavg", "lora", "fedrep")]
    seen = compare_sites(split, task, True, 9, methods, 3, monkeypatch)
    assert seen["uploaded"] and seen["moved"]
