"""The part of a run's report that shows prompts: what they look like, and how they are mixed."""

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
from fl_sim.reports.page import Gallery, Part, Plot, picture_address
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.runs.folder import RunFolder
from fl_sim.utils.terminal import percent

_PICTURE_SIDE = 168
_MOST_EXPERTS_DRAWN = 16


def expert_parts(plan: Plan, folder: RunFolder, records: list[dict[str, Any]]) -> list[Part]:
    if plan.settings.method != "a2xp":
        return []
    state = folder.reported_state(folder.read_state())
    checkpoint, shared = state.checkpoint, state.shared
    experts = _experts(plan, shared)
    return [
        *_gallery(plan, experts),
        *([_own_domains(experts, records)] if len(experts) > 1 else []),
        *_attention(plan, checkpoint.evaluations),
        _costs(plan, records, checkpoint.peak_memory),
    ]


def _experts(plan: Plan, shared: Tensors) -> dict[str, np.ndarray]:
    """Each one's frame, or its adapters' W_up, both of which start at zero."""
    averaged = plan.settings.method_args.get("prompts") == "averaged"
    return {
        owner: shared[name]
        for slot, owner in enumerate(["All the domains"] if averaged else plan.job.clients)
        for name in (f"experts.{slot}{part}" for part in ("", ".frame", ".up"))
        if name in shared
    }


def _gallery(plan: Plan, experts: dict[str, np.ndarray]) -> list[Part]:
    if plan.settings.method_args.get("form") == "prefix":
        return []
    frame = Frame(plan.job.image_size, plan.settings.method_args.get("width"))
    pictures = [
        (name, _picture(frame, prompt))
        for name, prompt in list(experts.items())[:_MOST_EXPERTS_DRAWN]
    ]
    note = "Grey is zero. Each is scaled to three of its own standard deviations."
    return [Gallery("The experts", pictures, note)]


def _picture(frame: Frame, prompt: np.ndarray) -> str:
    painted = frame(torch.from_numpy(prompt)[None])[0].permute(1, 2, 0).numpy()
    levels = (127.5 * (1 + painted / (3 * prompt.std() + 1e-12))).clip(0, 255).astype(np.uint8)
    return picture_address(
        Image.fromarray(levels).resize((_PICTURE_SIDE,) * 2, Image.Resampling.NEAREST)
    )


def _own_domains(experts: dict[str, np.ndarray], records: list[dict[str, Any]]) -> Table:
    after = {record["phase"]: record["accuracies"] for record in records if "accuracies" in record}
    plain = [scores for phase, scores in after.items() if phase not in ("experts", "mixer")]
    return Table(
        "Each expert on its own domain",
        ["Domain", "Without a prompt, %", "With its expert, %", "The expert's norm"],
        [
            [
                name,
                *(percent(scores.get(name)) for scores in (plain[-1], after.get("experts", {}))),
                f"{np.linalg.norm(prompt):.1f}",
            ]
            for name, prompt in experts.items()
        ],
        ["On the domain's test split, with the common head. An adapter's norm is that of W_up."],
    )


def _attention(plan: Plan, evaluations: dict[str, Evaluation]) -> list[Part]:
    observed = {
        f"{plan.settings.target} (target)" if name == SERVER else name: one.observed
        for name, one in list(evaluations.items())[-_MOST_EXPERTS_DRAWN:]
        if one.observed.get("mean_size")
    }
    if not observed:
        return []
    histograms = {
        name: [v for key, v in one.items() if key.startswith("histogram")]
        for name, one in observed.items()
    }
    return [
        Plot(
            "Attention weights",
            plots.violins(histograms, plan.job.clients),
            "Each panel is one domain's test images. "
            "An image's weights are divided by the sum of their sizes.",
        ),
        Table(
            "Do the experts get different weights?",
            ["Images", "Mean size of a weight", "F", "p"],
            [
                [name, f"{one['mean_size'][0]:.2f}", *_f_and_p(one.get("anova", []))]
                for name, one in observed.items()
            ],
            [
                "Repeated-measures ANOVA, with images as subjects. "
                + (
                    "Under tanh, a mean size near 1 is saturation."
                    if plan.settings.method_args.get("form", "paper") == "paper"
                    else f"Equal weights have a size of {1 / len(plan.job.clients):.2f}."
                )
            ],
        ),
    ]


def _f_and_p(anova: list[float]) -> list[str]:
    return [f"{value:.3g}" for value in anova] if len(anova) == 2 else ["n/a", "n/a"]


def _costs(plan: Plan, records: list[dict[str, Any]], peak_memory: int) -> Table:
    flops = count_flops(plan)
    mixer = sum(
        math.prod(spec.shape)
        for name, spec in plan.tensors.items()
        if not name.startswith(("network.", "head_change.", f"{PART}.")) and ".running_" not in name
    )
    rows = [
        ["Parameters of the mixer, with its embedder and experts", f"{mixer:,}"],
        [
            "Memory for all the weights",
            byte_size(4 * (parameter_count(plan, "shared") + parameter_count(plan, "frozen"))),
        ],
        ["Peak memory of a client's process", byte_size(peak_memory)],
        ["GFLOPs to classify one image", f"{flops.inference / 1e9:.2f}" if flops else "n/a"],
        *(
            [
                f"Seconds in the phase {phase.name}",
                f"{sum(r['seconds'] for r in records if r['phase'] == phase.name):.1f}",
            ]
            for phase in plan.phases
        ),
    ]
    return Table("Cost", ["", "Amount"], rows)
