"""Conversions between the files of earlier releases and this one's.

Each is applied once, where its file is loaded or saved. A run that an earlier release began
continues with the behaviour that it began with.
"""

from collections.abc import Callable
from typing import Any

from fl_sim.io.tensors import Tensors
from fl_sim.protocol.plan import RUN_FORMAT, Plan
from fl_sim.settings.fields import Settings

FORMER_DEFAULTS: dict[str, dict[str, Any]] = {"apfl": {"apart": False}}
"""By method, the arguments whose defaults were different in release 0.1.0."""

NEWER_EXPORT_SETTINGS = {"task", "window", "slices", "axes", "pooling"}
"""The settings that format 1 of model.json lacks. They are stored only if not at their defaults."""

_FORMER_APFL = (
    "release 0.1.0 began this run, so it keeps APFL's apart=false, whose alpha can collapse and "
    "leave FedAvg's model. For today's default, apart=true, choose another `out`."
)
_UNKNOWN_CODE = (
    "release 0.1.0 began this run and kept no hash of the method's code, so an edit made since "
    "then cannot be detected."
)

# run.json


def upgrade_plan(plan: Plan) -> Plan:
    """Convert a stored plan to the current format."""
    if plan.format == RUN_FORMAT:
        return plan
    return plan.model_copy(update={"format": RUN_FORMAT, "warnings": _legacy_warnings(plan)})


def began_in_format_1(plan: Plan) -> bool:
    """Say whether release 0.1.0 began the run."""
    return plan.first_format == 1


def former_defaults_of(plan: Plan) -> dict[str, Any]:
    """Return the method arguments that a run keeps at their former defaults."""
    if not began_in_format_1(plan):
        return {}
    former = FORMER_DEFAULTS.get(plan.settings.method, {})
    arguments = plan.settings.method_args
    return {name: value for name, value in former.items() if arguments.get(name) == value}


def _legacy_warnings(plan: Plan) -> tuple[str, ...]:
    warnings = []
    if former_defaults_of(plan):
        warnings.append(_FORMER_APFL)
    is_users_method = ":" in plan.settings.method
    if began_in_format_1(plan) and is_users_method:
        warnings.append(_UNKNOWN_CODE)
    return tuple(warnings)


# Resuming a run


def keep_first_format(plan: Plan, earlier: Plan) -> Plan:
    """Give a resumed run's plan the format that the run began in, and the warnings about that."""
    warnings = (*_legacy_warnings(earlier), *plan.warnings)
    return plan.model_copy(update={"first_format": earlier.first_format, "warnings": warnings})


def keep_noise(plan: Plan, earlier: Plan) -> Plan:
    """Keep the noise that a run began with, since release 0.2.0 sized it for every round."""
    if plan.job.noise == earlier.job.noise:
        return plan
    job = plan.job.model_copy(update={"noise": earlier.job.noise})
    return plan.model_copy(update={"job": job, "budgets": earlier.budgets})


def keep_dicom_decoding(settings: Settings, earlier: Settings | None) -> Settings:
    """Decode DICOM as the run began to. Release 0.1.0 stored None, which means linear."""
    original = earlier.dicom_decoding if earlier else "standard"
    if settings.dicom_decoding in (None, original or "linear"):
        return settings.model_copy(update={"dicom_decoding": original})
    return settings


def began_with_weights_configuration(earlier: Settings) -> bool:
    """Say whether a run read the configuration of its weights. If not, it must continue without."""
    return bool(earlier.mean) or "norm_eps" in earlier.model_args


def keep_weights_configuration(configuration: dict[str, Any], earlier: Settings) -> dict[str, Any]:
    """Drop the parts of the weights' configuration that a run began without.

    Release 0.2.0 read neither timm's `interpolation` nor OpenCLIP's network.
    """
    kept = {key: value for key, value in configuration.items() if getattr(earlier, key)}
    if "model_args" in kept:
        arguments = kept["model_args"].items()
        kept["model_args"] = {key: value for key, value in arguments if key in earlier.model_args}
    return kept


# A run's results


def upgrade_summary(
    summary: dict[str, Any], find_warnings: Callable[[list[str]], list[str]]
) -> dict[str, Any]:
    """Add the keys that release 0.1.0 did not write to a completed run's summary.

    `find_warnings` is given the clients that have a score, and returns the run's warnings.
    """
    if summary.get("status") != "completed" or "warnings" in summary:
        return summary
    scored = [name for name, client in summary["clients"].items() if client["accuracy"] is not None]
    return summary | {
        "warnings": find_warnings(scored),
        "clients_scored": len(scored),
        "val_score": summary["val_accuracy"],
        "overall": None,
        "privacy": None,
        "reported_round": summary["rounds"],
    }


def training_bytes_down(record: dict[str, Any], plan: Plan) -> int:
    """Read a round's downloads for training, or count them for a round of release 0.2.0."""
    if "bytes_down_training" in record:
        return int(record["bytes_down_training"])
    if plan.settings.scope == "pooled":
        return 0
    return sum(plan.download_bytes(record["round"], name) for name in record.get("trained", ()))


def upgrade_predictions(stored: Tensors, prefix: str) -> Tensors:
    """Count each image as one patient in the predictions of release 0.1.0, which named none."""
    return {f"{prefix}patients": stored[f"{prefix}indices"], **stored}


# model.json


def to_oldest_export_format(description: dict[str, Any]) -> dict[str, Any]:
    """Convert the contents of model.json to the oldest format whose readers give the same answers.

    Format 2 has no bags, and a threshold only for two classes. Readers of format 1 would ignore a
    threshold, the newer settings and any interpolation but bilinear.
    """
    has_newer_threshold = description["operating_point"] and len(description["classes"]) > 2
    if has_newer_threshold or description["examples"] != "image":
        return description | {"format": 3}
    preprocessing = dict(description["preprocessing"])
    # Programs pass format 1's `preprocessing` on as arguments, so it must have no further key.
    interpolation = preprocessing.pop("interpolation")
    has_newer_settings = description["settings"].keys() & NEWER_EXPORT_SETTINGS
    if description["operating_point"] or has_newer_settings or interpolation != "bilinear":
        return description | {"format": 2}
    return description | {"format": 1, "preprocessing": preprocessing}


# A site's state


def upgrade_sent_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Convert a line of a site's sent.jsonl from 0.2.0, whose `charged` was a flag and not ids."""
    charged = entry.get("charged")
    if not isinstance(charged, bool):
        return entry
    return entry | {"charged": [], "charged_without_id": charged}
