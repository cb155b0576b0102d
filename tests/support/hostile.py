"""An operator who sends a site any task at all. It also works against release 0.2.0."""

import json
import uuid
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from samples import TINY_VIT, picture, resolved

from fl_sim.client.app import answer
from fl_sim.methods.registry import create_runner
from fl_sim.models.devices import preserve_torch_state
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import Instruction, instruction_message, read_upload
from fl_sim.protocol.plan import RoundInfo
from fl_sim.protocol.wires import FlatWire
from fl_sim.site.policy import read_policy
from fl_sim.site.state import SiteState

CLASSES = ("ill", "well")
RUN = {
    "method": "linear-probe",
    "model": "vit_mini",
    "model_args": TINY_VIT | {"depth": 1},
    "weights": "",
    "image_size": 8,
    "epsilon": 2,
    "rounds": 1,
    "local_epochs": 1,
    "batch_size": 256,
    "optimizer": "sgd",
    "lr": 1,
    "min_samples": 1,
    "device": "cpu",
    "federation": "kit",
    "out": "unused",
}


def write_site(root, patients=40, grouped=True):
    """Write a manifest in which every third patient has two images, and return its path."""
    rng, rows = np.random.default_rng(0), []
    Path(root).mkdir(parents=True)
    for patient in range(patients):
        for view in range(1 + (patient % 3 == 0)):
            name = f"p{patient}-{view}.png"
            Image.fromarray(picture(patient % 2, rng)).save(Path(root, name))
            rows.append([name, CLASSES[patient % 2], f"p{patient}"][: 3 if grouped else 2])
    header = "path,label,group" if grouped else "path,label"
    manifest = Path(root, "scans.csv").absolute()
    manifest.write_text("\n".join([header, *map(",".join, rows)]) + "\n")
    return manifest


class Operator:
    """It talks to the one site `a`, whose state is in `folder`."""

    def __init__(self, data, folder="a", task="single-label", **policy):
        self.task = task
        self.state = SiteState(Path(folder).absolute())
        self.start(data, **policy)

    def start(self, data, **policy):
        own = {"data": str(data), "task": self.task}
        self.state.set_up("a", Path.cwd() / "kit", own, read_policy(policy))

    def draft(self, classes=CLASSES, sites=("a",), unchecked=None, **given):
        """Make a job. `unchecked` are settings that an honest server would refuse."""
        settings = resolved(RUN | given | {"clients": len(sites)})
        settings = settings.model_copy(update=unchecked or {})
        job = Job(
            run_id="",
            settings=settings,
            classes=classes,
            clients=sites,
            image_size=settings.image_size,
        )
        return job.portable()

    def join(self, noise=5, **given):
        """Join, and return the job of a new run, whatever the site has answered."""
        return self.begun(job := self.draft(**given), self.ask("join", job)[0], noise)

    def begun(self, job, report, noise=5):
        update = {"run_id": uuid.uuid4().hex, "noise": dict.fromkeys(job.clients, noise)}
        if sizes := (report.get("survey") or {}).get("sizes"):
            update["sizes"] = {"a": sizes}
        return Job.model_validate(job.model_dump() | update)

    def ask(self, kind, job, weights=None, number=1, phase=None, final=False, **fields):
        """Return the report as it travels, and the tensors."""
        round_info = None
        if kind in ("train", "evaluate", "finish"):
            round_info = RoundInfo(
                round=number, phase=phase or next(iter(phases(job))), final=final
            )
        task = Instruction(
            kind=kind, job=job, round_info=round_info, **{"versions": {"a": 0}} | fields
        )
        arrays = None if weights is None else FlatWire().pack(weights)
        message = instruction_message(task, arrays, 1)
        with preserve_torch_state():
            message.content = answer(message, self.state)
        (report,) = json.loads(message.content["reports"]["json"])
        upload = read_upload(message, "a")
        return report, FlatWire().unpack(upload) if len(upload) else {}

    def log(self):
        return [json.loads(line) for line in self.state.sent_file.read_text().splitlines()]


_benches = {}


def _runner(job):
    key = job.model_dump_json(include={"settings", "classes", "clients", "image_size"})
    if key not in _benches:
        _benches[key] = create_runner(job, torch.device("cpu"), speedups=False)
    return _benches[key]


def phases(job):
    return _runner(job).phases


def weights_for(job, phase=None, scale=0.1, seed=0):
    """Draw random values for the tensors that the site receives in a phase."""
    runner, rng = _runner(job), np.random.default_rng(seed)
    names = runner.weights.received_by("a", runner.phases[phase or next(iter(runner.phases))])
    with np.errstate(over="ignore"):
        return {
            name: (scale * rng.normal(size=runner.weights.specs[name].shape)).astype("f4")
            for name in names
        }
