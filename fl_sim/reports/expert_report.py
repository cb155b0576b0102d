"""The part of an A2XP run's report that shows its experts, and how they are mixed."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image

from fl_sim.aggregation.closed_form import PART
from fl_sim.io.tensors import Tensors
from fl_sim.models.prompts import Frame
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.plan import SERVER, Plan
from fl_sim.reports import plots
from fl_sim.reports.costs import count_flops, parameter_count
from fl_sim.reports.page import Gallery, Part, Plot, picture_url
from fl_sim.reports.score_tables import with_unit
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.runs.folder import RunFolder
from fl_sim.tasks.registry import task_for

_PICTURE_SIZE = 168
_MAX_EXPERTS_DRAWN = 16


def expert_parts(plan: Plan, folder: RunFolder, records: list[dict[str, Any]]) -> list[Part]:
    if plan.settings.method != "a2xp":
        return []
    state = folder.reported_state(folder.read_state())
    experts = _experts(plan, state.shared)
    parts = _gallery(plan, experts)
    if len(experts) > 1:
        parts.append(_own_domains(plan, experts, records))
    parts += _attention(plan, state.checkpoint.evaluations)
    parts.append(_costs(plan, records, state.checkpoint.peak_memory))
    return parts


def _experts(plan: Plan, shared: Tensors) -> dict[str, np.ndarray]:
    """Return each expert's frame, or its adapters' W_up. Both of those start at zero."""
    averaged = plan.settings.method_args.get("prompts") == "averaged"
    owners = ["All the domains"] if averaged else plan.job.clients
    experts = {}
    for slot, owner in enumerate(owners):
        for name in (f"experts.{slot}", f"experts.{slot}.frame", f"experts.{slot}.up"):
            if name in shared:
                experts[owner] = shared[name]
    return experts


def _gallery(plan: Plan, experts: dict[str, np.ndarray]) -> list[Part]:
    if plan.settings.method_args.get("form") == "prefix":
        return []
    frame = Frame(plan.job.image_size, plan.settings.method_args.get("width"))
    pictures = [
        (name, _picture(frame, prompt))
        for name, prompt in list(experts.items())[:_MAX_EXPERTS_DRAWN]
    ]
    note = "Grey is zero. Each is scaled to three of its own standard deviations."
    return [Gallery("The experts", pictures, note)]


def _picture(frame: Frame, prompt: np.ndarray) -> str:
    painted = frame(torch.from_numpy(prompt)[None])[0].permute(1, 2, 0).numpy()
    levels = (127.5 * (1 + painted / (3 * prompt.std() + 1e-12))).clip(0, 255).astype(np.uint8)
    return picture_url(
        Image.fromarray(levels).resize((_PICTURE_SIZE,) * 2, Image.Resampling.NEAREST)
    )


def _own_domains(
    plan: Plan, experts: dict[str, np.ndarray], records: list[dict[str, Any]]
) -> Table:
    """Compare each domain's score before and after its expert was trained."""
    metric = task_for(plan.settings).headline
    key = metric.by_client_key
    by_phase = {record["phase"]: record[key] for record in records if key in record}
    before = [scores for phase, scores in by_phase.items() if phase not in ("experts", "mixer")][-1]
    after = by_phase.get("experts", {})
    rows = [
        [
            name,
            metric.number(before.get(name)),
            metric.number(after.get(name)),
            f"{np.linalg.norm(prompt):.1f}",
        ]
        for name, prompt in experts.items()
    ]
    columns = [with_unit("Without a prompt", metric), with_unit("With its expert", metric)]
    note = "On the domain's test split, with the common head. An adapter's norm is that of W_up."
    header = ["Domain", *columns, "The expert's norm"]
    return Table("Each expert on its own domain", header, rows, [note])


def _attention(plan: Plan, evaluations: dict[str, Evaluation]) -> list[Part]:
    """Show the weights that the mixer gives the experts, on each domain's test images."""
    observed = {}
    for name, evaluation in list(evaluations.items())[-_MAX_EXPERTS_DRAWN:]:
        if evaluation.observed.get("mean_size"):
            domain = f"{plan.settings.target} (target)" if name == SERVER else name
            observed[domain] = evaluation.observed
    if not observed:
        return []
    histograms = {
        domain: [counts for key, counts in statistics.items() if key.startswith("histogram")]
        for domain, statistics in observed.items()
    }
    plot = Plot(
        "Attention weights",
        plots.violins(histograms, plan.job.clients),
        "Each panel is one domain's test images. "
        "An image's weights are divided by the sum of their sizes.",
    )
    rows = [
        [domain, f"{statistics['mean_size'][0]:.2f}", *_f_and_p(statistics.get("anova", []))]
        for domain, statistics in observed.items()
    ]
    note = "Repeated-measures ANOVA, with images as subjects. "
    if plan.settings.method_args.get("form", "paper") == "paper":
        note += "Under tanh, a mean size near 1 is saturation."
    else:
        note += f"Equal weights have a size of {1 / len(plan.job.clients):.2f}."
    header = ["Images", "Mean size of a weight", "F", "p"]
    return [plot, Table("Do the experts get different weights?", header, rows, [note])]


def _f_and_p(anova: list[float]) -> list[str]:
    return [f"{value:.3g}" for value in anova] if len(anova) == 2 else ["n/a", "n/a"]


def _costs(plan: Plan, records: list[dict[str, Any]], peak_memory: int) -> Table:
    flops = count_flops(plan)
    mixer = sum(
        math.prod(spec.shape)
        for name, spec in plan.tensors.items()
        if not name.startswith(("network.", "head_change.", f"{PART}.")) and ".running_" not in name
    )
    weights = parameter_count(plan, "shared") + parameter_count(plan, "frozen")
    rows = [
        ["Parameters of the mixer, with its embedder and experts", f"{mixer:,}"],
        ["Memory for all the weights", byte_size(4 * weights)],
        ["Peak memory of a client's process", byte_size(peak_memory)],
        ["GFLOPs to classify one image", f"{flops.inference / 1e9:.2f}" if flops else "n/a"],
    ]
    for phase in plan.phases:
        seconds = sum(record["seconds"] for record in records if record["phase"] == phase.name)
        rows.append([f"Seconds in the phase {phase.name}", f"{seconds:.1f}"])
    return Table("Cost", ["", "Amount"], rows)
