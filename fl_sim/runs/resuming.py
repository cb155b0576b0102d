"""Starting a run folder, or taking one up again if it is the same run."""

import logging
import os
import shutil
import uuid
from typing import Any

from fl_sim.basics.errors import InputError, listing
from fl_sim.basics.files import PARTIAL_SUFFIX, holds_other_things
from fl_sim.basics.tensor_files import Tensors
from fl_sim.config import ARGUMENT_KEYS, LAUNCHER_KEYS, Settings, dashed, is_named_data
from fl_sim.data.selections import ClientData, save_selections
from fl_sim.methods.registry import with_all_arguments
from fl_sim.plan import Plan
from fl_sim.runs.folder import LOCK_NAME, RunFolder
from fl_sim.runs.releases import legacy_warnings
from fl_sim.runs.summary import mend, unfinished
from fl_sim.server.state import State

log = logging.getLogger("fl_sim")

DATA_PAGE = "data.html"

_FREE_KEYS = (
    *LAUNCHER_KEYS,
    "out",
    "data_root",
    "cache_dir",
    "round_timeout",
    "site_timeout",
    "quorum",
    "rounds",
)
_BIT_CHANGING_KEYS = ("device", "threads", "compile")


def identity(settings: Settings, with_paths: bool = False) -> dict[str, Any]:
    """The settings that make a run what it is. Files may move, so they are compared by content."""
    values = settings.model_dump(mode="json", exclude={*_FREE_KEYS, *_BIT_CHANGING_KEYS})
    for key in ARGUMENT_KEYS:
        values |= {f"{key}.{name}": value for name, value in values.pop(key).items()}
    values["federation"] = (
        settings.federation if with_paths else "sites" if settings.federation else ""
    )
    if not with_paths and not is_named_data(settings.data):
        values["data"] = "a file"
    return {
        dashed(key): "a file"
        if not with_paths and isinstance(value, str) and os.path.isabs(value)
        else value
        for key, value in values.items()
    }


def check_resumable(plan: Plan, folder: RunFolder) -> Plan | None:
    """The plan of the run that `plan` continues, or None if it is a fresh start."""
    if not folder.plan_file.exists():
        ours = (LOCK_NAME, DATA_PAGE, folder.plan_file.name + PARTIAL_SUFFIX)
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
    old, new = earlier.fingerprints, plan.fingerprints
    if changed := [key for key in old | new if old.get(key) != new.get(key)]:
        refuse_changes([f"its data has changed: {listing(changed)}"], folder)
    _check_rounds(earlier, plan, folder)
    return earlier


def settings_changes(earlier: Settings, settings: Settings) -> list[str]:
    if earlier.method == settings.method:  # this release may have added arguments
        earlier = with_all_arguments(earlier)
    old, new = identity(earlier), identity(settings)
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
    return summary.get("status") == "completed" and summary["rounds"] == plan.rounds


def open_run(plan: Plan, data: dict[str, ClientData], initial: Tensors, folder: RunFolder) -> Plan:
    """Make the folder ready for the round loop. The caller holds its lock."""
    earlier = check_resumable(plan, folder)
    run_id = earlier.job.run_id if earlier else uuid.uuid4().hex
    plan = plan.model_copy(update={"job": plan.job.model_copy(update={"run_id": run_id})})
    if earlier:
        mend(folder)
        warnings = (*legacy_warnings(earlier), *plan.warnings)
        plan = plan.model_copy(update={"first_format": earlier.first_format, "warnings": warnings})
        _warn_of_changed_bits(earlier, plan)
        log.info("resuming %s after round %d", folder.path, len(folder.read_metrics()))
    elif folder.metrics_file.exists():
        log.warning("replacing the run that a ServerApp of your own left in %s.", folder.path)
        for file in (folder.summary_file, folder.checkpoint_file, folder.metrics_file):
            file.unlink(missing_ok=True)
    folder.write_plan(plan)
    save_selections(folder.split_file, data)
    shutil.rmtree(folder.exchange, ignore_errors=True)
    if not earlier:
        folder.commit(State(plan, initial))
    if not (earlier and is_complete(plan, folder.read_summary())):
        folder.write_summary(unfinished(plan, folder, "running"))
    return plan


def _warn_of_changed_bits(earlier: Plan, plan: Plan) -> None:
    for key in _BIT_CHANGING_KEYS:
        old, new = (
            getattr(one if key == "device" else one.settings, key) for one in (earlier, plan)
        )
        if old != new:
            log.warning(
                "%s was %s, and is now %s: results may differ in their last bits.", key, old, new
            )
