"""Starting a run in its folder, or resuming it if the folder holds the same run."""

import logging
import shutil
import uuid
from typing import Any

from fl_sim import compat
from fl_sim.data.selections import save_selections
from fl_sim.data.split_record import save_split_record
from fl_sim.data.subgroups import save_subgroups
from fl_sim.io.files import PARTIAL_SUFFIX, holds_other_things
from fl_sim.io.locks import LOCK_NAME
from fl_sim.methods.registry import methods
from fl_sim.protocol.plan import Plan
from fl_sim.protocol.shared_folder import DATA_PAGE, PLOTS
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.planning import Prepared
from fl_sim.runs.results.summary import rebuild_outputs, unfinished_summary, write_results
from fl_sim.server.state import State
from fl_sim.settings.fields import Settings, keys_where
from fl_sim.settings.identity import identity
from fl_sim.settings.metadata import REPORT
from fl_sim.training.fingerprints import describe_weights
from fl_sim.utils.errors import InputError, listing

log = logging.getLogger("fl_sim")

_REPORT_KEYS = keys_where(lambda info: info.group == REPORT)


class AnotherRunError(InputError):
    """A folder holds a run with other settings, code or data."""


def check_resumable(plan: Plan, folder: RunFolder) -> Plan | None:
    """Return the stored plan that `plan` continues, or None for a fresh start.

    Raise an InputError if the folder holds another run, or anything else.
    """
    if not folder.plan_file.exists():
        ours = (LOCK_NAME, DATA_PAGE, PLOTS, folder.plan_file.name + PARTIAL_SUFFIX)
        if holds_other_things(folder.path, ours):
            raise InputError(f"{folder.path} exists and is not a run folder. Choose another `out`.")
        return None
    earlier = folder.read_plan()
    if not folder.has_progress():
        return None
    refuse_changes(settings_changes(earlier.settings, plan.settings), folder)
    refuse_changes(_code_changes(earlier, plan), folder)
    refuse_changes(_data_changes(earlier, plan), folder)
    _check_rounds(earlier, plan, folder)
    return earlier


def _code_changes(earlier: Plan, plan: Plan) -> list[str]:
    """Describe the first edit, if any, to a user's own code."""
    settings = plan.settings
    if earlier.job.method_code not in ("", plan.job.method_code):
        return [f"the method {settings.method} has changed: its code was edited"]
    if earlier.aggregator_code != plan.aggregator_code:
        return [f"the aggregator {settings.aggregator} has changed: its code was edited"]
    if earlier.sampler_code != plan.sampler_code:
        return [f"the client sampler {settings.client_sampler} has changed: its code was edited"]
    if earlier.job.augment_code != plan.job.augment_code:
        return [f"augment '{settings.own_augmentation}' has changed: its code was edited"]
    if plan.job.model_code and earlier.fingerprints["weights"] != plan.fingerprints["weights"]:
        return [f"{describe_weights(settings)} have changed"]
    return []


def _data_changes(earlier: Plan, plan: Plan) -> list[str]:
    old, new = earlier.fingerprints, plan.fingerprints
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"its data has changed: {listing(changed)}"] if changed else []


def settings_changes(earlier: Settings, settings: Settings) -> list[str]:
    """Describe each changed setting that makes this another run."""
    if earlier.method == settings.method:  # this release may have added arguments
        earlier = methods.with_default_arguments(earlier)
    old, new = identity(earlier), identity(settings)
    if earlier.epsilon and settings.method != "closed-form":
        key = "rounds, for which the noise was sized,"
        old[key], new[key] = earlier.rounds, settings.rounds
    return [
        f"{key} was {old.get(key)!r}, and is now {new.get(key)!r}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]


def refuse_changes(changes: list[str], folder: RunFolder) -> None:
    if changes:
        raise AnotherRunError(
            f"{folder.path} holds another run:\n"
            + "".join(f"  {line}\n" for line in changes)
            + "Undo the change to resume it, or choose another `out`."
        )


def _check_rounds(earlier: Plan, plan: Plan, folder: RunFolder) -> None:
    """Refuse a new number of rounds that does not fit the rounds that are committed."""
    if plan.rounds == earlier.rounds:
        return
    change = f"rounds was {earlier.settings.rounds}, and is now {plan.settings.rounds}"
    checkpoint = folder.read_state().checkpoint
    committed = checkpoint.round
    if any(
        earlier.round_info(n).phase != plan.round_info(n).phase for n in range(1, committed + 1)
    ):
        raise InputError(f"{change}, which moves the method's phases. Choose another `out`.")
    if plan.rounds == committed and checkpoint.final:
        return  # an extension was given up before it committed anything
    if plan.rounds < committed:
        raise InputError(
            f"{change}, but {folder.path} has committed {committed}. Raise it, "
            "or choose another `out`."
        )
    if plan.phases[-1].scheduled and committed > earlier.rounds - earlier.phases[-1].rounds:
        raise InputError(
            f"{change}, but the {plan.phases[-1].name}'s learning-rate schedule depends on "
            "it. Choose another `out`."
        )


def is_complete(plan: Plan, summary: dict[str, Any]) -> bool:
    """Say whether the summary is of a run that has done all that `plan` asks."""
    if summary.get("status") != "completed":
        return False
    return bool(summary["rounds"] == plan.rounds or summary.get("stopped_early"))


def open_run(prepared: Prepared, folder: RunFolder) -> Plan:
    """Make the folder ready for the round loop, and return its plan. The caller holds its lock."""
    plan = prepared.plan
    earlier = check_resumable(plan, folder)
    run_id = (earlier or plan).job.run_id or uuid.uuid4().hex
    plan = plan.model_copy(update={"job": plan.job.model_copy(update={"run_id": run_id})})
    if earlier:
        rebuild_outputs(folder)
        plan = compat.keep_first_format(plan, earlier)
        plan = compat.keep_noise(plan, earlier)
        _warn_of_numerical_changes(earlier, plan)
        log.info("resuming %s after round %d", folder.path, len(folder.read_metrics()))
    elif folder.metrics_file.exists():
        log.warning("replacing the run that a ServerApp of your own left in %s.", folder.path)
        for file in (folder.summary_file, folder.checkpoint_file, folder.metrics_file):
            file.unlink(missing_ok=True)
    folder.write_plan(plan)
    save_selections(folder.split_file, prepared.data)
    save_subgroups(folder.path, prepared.subgroups)
    if not plan.settings.federation:
        save_split_record(folder.path, prepared.data, run_id, prepared.earlier_split)
    shutil.rmtree(folder.exchange, ignore_errors=True)
    if not earlier:
        for file in folder.path.glob("clients/*/state-000000.*"):  # of a start that was given up
            file.unlink()
        start = prepared.starting_point()
        if start:
            start.save(folder, plan)
        folder.commit(State(plan, prepared.initial))
    if not (earlier and is_complete(plan, folder.read_summary())):
        folder.write_summary(unfinished_summary(plan, folder, "running"))
    elif any(getattr(earlier.settings, key) != getattr(plan.settings, key) for key in _REPORT_KEYS):
        write_results(folder, folder.read_state())  # its warnings follow from those
    return plan


def _warn_of_numerical_changes(earlier: Plan, plan: Plan) -> None:
    for key in keys_where(lambda tags: tags.on_resume == "warn"):
        if key == "device":  # the setting may be "auto", and the plan has what that chose
            old, new = earlier.device, plan.device
        else:
            old, new = getattr(earlier.settings, key), getattr(plan.settings, key)
        if old != new:
            log.warning(
                "%s was %s, and is now %s: results may differ in their last bits.", key, old, new
            )
