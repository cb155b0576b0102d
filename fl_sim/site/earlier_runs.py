"""What a site keeps of its earlier runs: their splits, and the models that it had in them."""

from collections.abc import Iterable
from contextlib import suppress

from fl_sim.data.split_record import SplitRecord
from fl_sim.io.tensors import Tensors, load_tensors
from fl_sim.protocol.job import Job
from fl_sim.site.history import SNAPSHOT, past_runs
from fl_sim.site.state import SiteState
from fl_sim.training.initial_values import matching
from fl_sim.training.model_runner import ModelRunner
from fl_sim.utils.errors import MachineError


def runs_joined(state: SiteState, runs: Iterable[str]) -> list[str]:
    """Select the runs in which the site's images have been used."""
    joined = {run.id for run in past_runs(state) if run.last_round or run.has_model}
    return [run for run in runs if run in joined]


def split_of_runs(state: SiteState, runs: Iterable[str]) -> tuple[SplitRecord | None, bool]:
    """Join the splits of those runs that the site took part in, and say whether any is lacking."""
    joined = runs_joined(state, runs)
    records = list(filter(None, (SplitRecord.load(state.run(run), run) for run in joined)))
    record = SplitRecord.joined(records) if records else None
    return record, bool(set(joined) - set(record.runs if record else ()))


def earlier_split(state: SiteState, job: Job) -> SplitRecord | None:
    return split_of_runs(state, [one.run for one in job.ancestors])[0] if job.ancestors else None


def record_old_splits(state: SiteState) -> None:
    """Record the splits of release 0.2.0's runs, before changed data replaces their images."""
    for file in state.path.glob("runs/*/split.safetensors"):
        SplitRecord.load(file.parent, file.parent.name)


def earlier_private(state: SiteState, runner: ModelRunner) -> Tensors | None:
    """Read the private tensors that a run starts from. Return None if the site has lost them."""
    ancestors = runner.job.ancestors
    if not (ancestors and runner.weights.weight_names("private")):
        return {}
    if not runs_joined(state, [ancestors[-1].run]):
        return {}
    with suppress(MachineError):
        tensors, note = load_tensors(state.run(ancestors[-1].run) / SNAPSHOT)
        if note["turn"]["round"] == ancestors[-1].round:
            return matching(tensors, note["job"]["classes"], runner, "private")
    return None
