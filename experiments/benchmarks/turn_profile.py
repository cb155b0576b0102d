"""Where one worker's time goes in a client's turn of the small workload."""

import re
import time
from collections import Counter
from pathlib import Path

import torch
from arithmetic import FIRST_TURN
from medians import table
from workloads import SMALL, generate, prepare

from fl_sim.methods.registry import create_runner

_KINDS = {
    "Matrix products": r"aten::(add)?mm|mkldnn::_linear",
    "GELU": r"aten::gelu",
    "Attention": r"aten::_scaled_dot",
    "LayerNorm": r"aten::native_layer_norm",
    "The optimizer": r"aten::_fused_sgd|Optimizer",
    "Copies, sums and other operators": r"aten::",
}
_REST = "Python and autograd, with the profiler's own cost"


def profile_turn(scratch: Path) -> str:
    # An average client. Four are scored for each that trains, so it has their test images too.
    settings = SMALL | generate(scratch, 2, train=562, test=750)
    prepared = prepare(settings | {"cache_dir": str(scratch / "cache")})
    job = prepared.plan.job
    torch.set_num_threads(1)
    runner, client = create_runner(job, torch.device("cpu")), job.clients[0]
    columns = {}
    for label, work in (("Training", runner.train), ("Evaluation", runner.evaluate)):
        work(client, FIRST_TURN, prepared.data[client])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            started = time.perf_counter()
            work(client, FIRST_TURN, prepared.data[client])
            total = 1e3 * (time.perf_counter() - started)
        spent: Counter[str] = Counter()
        for event in profile.key_averages():
            if kinds := [kind for kind, pattern in _KINDS.items() if re.match(pattern, event.key)]:
                spent[kinds[0]] += event.self_cpu_time_total / 1e3
        spent[_REST], spent["All"] = total - spent.total(), total
        columns[f"{label}, ms"] = spent
    rows = [
        {"": kind, **{label: f"{spent[kind]:,.0f}" for label, spent in columns.items()}}
        for kind in (*_KINDS, _REST, "All")
    ]
    return table("An eighth of a round of the small workload, on one core", rows)
