"""What has changed since release 0.1.0, whose runs go on as they began."""

from typing import Any

from fl_sim.protocol.plan import RUN_FORMAT, Plan

FORMER_DEFAULTS: dict[str, dict[str, Any]] = {"apfl": {"apart": False}}
"""By method, the arguments whose defaults were different in format 1."""

_FORMER_APFL = (
    "release 0.1.0 began this run, so it keeps APFL's apart=false, whose alpha can collapse and "
    "leave FedAvg's model. For today's default, apart=true, choose another `out`."
)
_UNKNOWN_CODE = (
    "release 0.1.0 began this run and kept no hash of the method's code, so an edit made since "
    "then cannot be detected."
)


def migrated(plan: Plan) -> Plan:
    if plan.format == RUN_FORMAT:
        return plan
    return plan.model_copy(update={"format": RUN_FORMAT, "warnings": legacy_warnings(plan)})


def kept_defaults(plan: Plan) -> dict[str, Any]:
    """The former defaults that a run began with."""
    former = FORMER_DEFAULTS.get(plan.settings.method, {}) if plan.first_format == 1 else {}
    return {k: v for k, v in former.items() if plan.settings.method_args.get(k) == v}


def legacy_warnings(plan: Plan) -> tuple[str, ...]:
    own_method = plan.first_format == 1 and ":" in plan.settings.method
    return (_FORMER_APFL,) * bool(kept_defaults(plan)) + (_UNKNOWN_CODE,) * own_method


def upgrade_sent_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Convert a line of a site's sent.jsonl from 0.2.0, whose `charged` was a flag and not ids."""
    charged = entry.get("charged")
    if not isinstance(charged, bool):
        return entry
    return entry | {"charged": [], "charged_without_id": charged}
