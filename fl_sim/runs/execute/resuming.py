"""Starting a run folder, or taking one up again if it is the same run."""

import logging
import shutil
import uuid
from typing import Any

from fl_sim.compat import legacy_warnings
from fl_sim.data.selections import save_selections
from fl_sim.io.files import PARTIAL_SUFFIX, holds_other_things
from fl_sim.io.locks import LOCK_NAME
from fl_sim.methods.registry import methods
from fl_sim.protocol.plan import Plan
from fl_sim.protocol.shared_folder import DATA_PAGE, PLOTS
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.planning import Prepared
from fl_sim.runs.results.summary import mend, unfinished
from fl_sim.server.state import State
from fl_sim.settings.fields import (
    Settings,
    keys_where,
)
from fl_sim.settings.identity import identity
from fl_sim.training.fingerprints import describe_weights
from fl_sim.utils.errors import InputError, listing

log = logging.getLogger("fl_sim")


def check_resumable(plan: Plan, folder: RunFolder) -> Plan | None:
    """The plan of the run that `plan` continues, or None if it is a fresh start."""
    if not folder.plan_file.exists():
        ours = (LOCK_NAME, DATA_PAGE, PLOTS, folder.plan_file.name + PARTIAL_SUFFIX)
        if holds_other_things(folder.path, ours):
            raise InputError(f"{folder.path} exists and is not a run folder. Choose another `out`.")
        return None
    earlier = folder.read_plan()
    if not folder.has_progress():
        return None
    refuse_changes(settings_changes(earlier.settings, plan.settings), folder)
    if earlier.job.method_code not in ("", plan.job.method_code):
        refuse_changes(
            [f"the method {plan.settings.method} has changed: its code was edited"], folder
        )
    if earlier.aggregator_code != plan.aggregator_code:
        name = plan.settings.aggregator
        refuse_changes([f"the aggregator {name} has changed: its code was edited"], folder)
    old, new = earlier.fingerprints, plan.fingerprints
    if plan.job.model_code and old["weights"] != new["weights"]:
        refuse_changes([f"{describe_weights(plan.settings)} have changed"], folder)
    if changed := [key for key in old | new if old.get(key) != new.get(key)]:
        refuse_changes([f"its data has changed: {listing(changed)}"], folder)
    _check_rounds(earlier, plan, folder)
    return earlier


def settings_changes(earlier: Settings, settings: Settings) -> list[str]:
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
        raise InputError(
            f"{folder.path} holds another run:\n"
            + "".join(f"  {line}\n" for line in changes)
            + "Undo the change to resume it, or choose another `out`."
        )


def _check_rounds(earlier: Plan, plan: Plan, folder: RunFolder) -> None:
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
    if summary.get("status") != "completed":
        return False
    return bool(summary["rounds"] == plan.rounds or summary.get("stopped_early"))


def open_run(prepared: Prepared, folder: RunFolder) -> Plan:
    """Make the folder ready for the round loop. The caller holds its lock."""
    earlier = check_resumable(plan := prepared.plan, folder)
    run_id = (earlier or plan).job.run_id or uuid.uuid4().hex
    plan = plan.model_copy(update={"job": plan.job.model_copy(update={"run_id": run_id})})
    if earlier:
        mend(folder)
        warnings = (*legacy_warnings(earlier), *plan.warnings)
        plan = plan.model_copy(update={"first_format": earlier.first_format, "warnings": warnings})
        if plan.job.noise != earlier.job.noise:  # release 0.2.0 sized it for every round
            job = plan.job.model_copy(update={"noise": earlier.job.noise})
            plan = plan.model_copy(update={"job": job, "budgets": earlier.budgets})
        _warn_of_changed_bits(earlier, plan)
        log.info("resuming %s after round %d", folder.path, len(folder.read_metrics()))
    elif folder.metrics_file.exists():
        log.warning("replacing the run that a ServerApp of your own left in %s.", folder.path)
        for file in (folder.summary_file, folder.checkpoint_file, folder.metrics_file):
            file.unlink(missing_ok=True)
    folder.write_plan(plan)
    save_selections(folder.split_file, prepared.data)
    shutil.rmtree(folder.exchange, ignore_errors=True)
    if not earlier:
        folder.commit(State(plan, prepared.initial))
    if not (earlier and is_complete(plan, folder.read_summary())):
        folder.write_summary(unfinished(plan, folder, "running"))
    return plan


def _warn_of_changed_bits(earlier: Plan, plan: Plan) -> None:
    for key in keys_where(lambda tags: tags.on_resume == "warn"):
        old, new = (
            getattr(one if key == "device" else one.settings, key) for one in (earlier, plan)
        )
        if old != new:
            log.warning(
                "%s was %s, and is now %s: results may differ in their last bits.", key, old, new
            )
