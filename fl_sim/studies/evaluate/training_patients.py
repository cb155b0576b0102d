"""Finding the records of who trained a model, since an export holds no patient's id or hash."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fl_sim.data.split_record import SplitRecord
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.index import remembered_folders
from fl_sim.runs.plan.splitting import recorded_split
from fl_sim.site.state import site_state_in
from fl_sim.studies.evaluate.models import Model
from fl_sim.utils.errors import InputError, MachineError, listing


def find_splits(
    models: Sequence[Model], given: Sequence[Path]
) -> tuple[SplitRecord | None, list[str]]:
    """Join the splits of all the runs behind the models, and warn of any that is not at hand."""
    wanted = {ancestor.run: None for model in models for ancestor in reversed(model.lineage)}
    for folder in given:
        if not any(_holds(folder, run) for run in wanted if run):
            raise InputError(
                f"{folder} holds none of the runs that trained the model "
                f"({listing(filter(None, wanted)) or 'its export names none'})."
            )
    records: list[SplitRecord] = []
    sites_by_run: dict[str, set[str]] = defaultdict(set)
    for run in filter(None, wanted):
        if any(run in record.runs for record in records):
            continue
        folders = dict.fromkeys([*given, *remembered_folders(run), *_nearby(models)])
        for folder in folders:
            record = _split_in(folder, run) if _holds(folder, run) else None
            if not record:
                continue
            records.append(record)
            state = site_state_in(folder)
            if state:
                for covered in record.runs:
                    sites_by_run[covered].add(state.read_info()["name"])
    known = {run for record in records for run in record.runs}
    warnings: list[str] = []
    for model in models:
        warnings += _warnings(model, known, sites_by_run[model.about.run or ""])
    return SplitRecord.joined(records) if records else None, warnings


def _nearby(models: Sequence[Model]) -> Iterator[Path]:
    """Yield the folders beside and above each model's, where its run most often is."""
    for model in models:
        if model.folder:
            yield model.folder.parent
            for pattern in ("*/run.json", "runs/*/run.json", "*/site.json", "*/state/site.json"):
                yield from (file.parent for file in sorted(model.folder.parent.glob(pattern)))


def _holds(folder: Path, run: str) -> bool:
    with suppress(InputError, OSError):
        state = site_state_in(folder)
        if state:
            return state.run(run).is_dir()
        return RunFolder(folder).read_plan().job.run_id == run
    return False


def _split_in(folder: Path, run: str) -> SplitRecord | None:
    state = site_state_in(folder)
    with suppress(InputError, MachineError):
        return SplitRecord.load(state.run(run), run) if state else recorded_split(RunFolder(folder))
    return None


def _warnings(model: Model, known: set[str], sites_found: set[str]) -> Iterator[str]:
    start = f"could not check whether {model.name} was trained on these patients"
    consequence = "If it was, the scores are too high."
    missing = [
        ancestor.run or "not named" for ancestor in model.lineage if ancestor.run not in known
    ]
    sites = _training_sites(model)
    if missing:
        yield (
            f"{start}, since no record of its run ({listing(missing)}) is at hand. {consequence} "
            "Give that run's folder, or the site's kit or state, with --run."
        )
    elif len(sites_found) < sites:
        yield (
            f"could check only the patients of {listing(sorted(sites_found))}, and {model.name} "
            f"was trained on {sites} sites. If these are another's patients, the scores are too "
            "high. Use `--federation`, or give that site's kit or state with --run."
        )
    elif any(ancestor.is_onboarded for ancestor in model.lineage):
        yield f"{start}, since onboarding keeps no record of the new site's. {consequence}"


def _training_sites(model: Model) -> int:
    """Count the real sites that trained a model together. Its export does not name them."""
    facts = model.about.facts
    if not (facts and facts.on_sites):
        return 0
    is_alone = facts.training.get("scope") == "alone" and not model.about.ancestors
    return 0 if is_alone else facts.clients
