"""The one function through which everything that a real site sends must pass.

Under a policy's `epsilon`, a field leaves only if RULES says that it is independent of the images,
or that it is noised and the ledger has charged it. A field that has no rule is withheld.
"""

import errno
import os
import re
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

from fl_sim.io.tensors import Tensors
from fl_sim.models.devices import is_out_of_memory
from fl_sim.protocol.evaluation import Details, Evaluation, GroupScores, GroupSums
from fl_sim.protocol.messages import ClientResult, SiteInfo
from fl_sim.protocol.privacy import Limit, NoisedSizes, NoisedTables, Offer
from fl_sim.protocol.record import Record
from fl_sim.site.charging import OverspentError
from fl_sim.site.policy import Policy, RefusalError
from fl_sim.site.stored_replies import SecaggReuseError
from fl_sim.utils.errors import InputError, MachineError

R = TypeVar("R", bound=Record)


class Rule(Enum):
    """When a field may leave a site that has a privacy limit."""

    INDEPENDENT = auto()
    """It does not depend on the images. A record inside it is checked field by field."""
    NOISED = auto()
    """It leaves only if the ledger has charged for the reply."""
    EXACT_SCORE = auto()
    """It is withheld unless the policy has `exact-scores`."""
    WITHHELD = auto()


def _rules(rule: Rule, fields: str) -> dict[str, Rule]:
    return dict.fromkeys(fields.split(), rule)


RULES: dict[type[Record], dict[str, Rule]] = {
    ClientResult: _rules(Rule.INDEPENDENT, "client error undecided evaluation site_info")
    | _rules(Rule.WITHHELD, "machine_fault diverged device place peak_memory repeatable")
    | _rules(Rule.WITHHELD, "loss logged"),
    SiteInfo: _rules(Rule.INDEPENDENT, "classes image_size examples layout weights code")
    | _rules(Rule.INDEPENDENT, "limit offer lacks_earlier_run evaluations")
    | _rules(Rule.NOISED, "sizes noised_cohort")
    | _rules(Rule.WITHHELD, "volumes split_sizes images grey_span leaked left_out cohort allows"),
    Evaluation: _rules(Rule.NOISED, "noised")
    | _rules(Rule.EXACT_SCORE, "test val sums details warning")
    | _rules(Rule.WITHHELD, "observed logged volumes"),
    Details: _rules(Rule.EXACT_SCORE, "labels everyone by_patient scores")
    | _rules(Rule.WITHHELD, "subgroups subgroup_scores withheld"),
    GroupSums: _rules(Rule.EXACT_SCORE, "patients overall positive"),
    GroupScores: _rules(Rule.EXACT_SCORE, "images patients estimates compared"),
    Limit: _rules(Rule.INDEPENDENT, "epsilon order renyi_left unit test_fraction val_fraction")
    | _rules(Rule.INDEPENDENT, "exact_scores allows_shared_noise"),
    Offer: _rules(Rule.INDEPENDENT, "signer key signature"),
    NoisedSizes: _rules(Rule.NOISED, "train val test") | _rules(Rule.INDEPENDENT, "noise unpaid"),
    NoisedTables: _rules(Rule.NOISED, "tables") | _rules(Rule.INDEPENDENT, "noise"),
}

FIXED_ERROR = "it failed, for a reason that `fl-sim site` shows there"
_INDEPENDENT_ERRORS = (RefusalError, OverspentError, SecaggReuseError)
_ABSOLUTE_PATH = re.compile(r"""(^|[\s'"(=:])(/|~/|[A-Za-z]:\\)[^\s/]""")


def outgoing(
    report: ClientResult, tensors: Tensors, policy: Policy, charges: Collection[str]
) -> tuple[ClientResult, Tensors]:
    """Return the part of a reply that may leave. `charges` are the releases that pay for it."""
    if policy.min_count > 1:  # a method's own numbers may rest on fewer patients than that
        report = _without_logged(report)
    if not policy.epsilon:
        return report, tensors
    allowed = {Rule.INDEPENDENT}
    if charges:
        allowed.add(Rule.NOISED)
    if policy.exact_scores:
        allowed.add(Rule.EXACT_SCORE)
    return _filter_record(report, allowed), tensors if charges else {}


def _without_logged(report: ClientResult) -> ClientResult:
    evaluation = report.evaluation and report.evaluation.model_copy(update={"logged": {}})
    return report.model_copy(update={"logged": {}, "evaluation": evaluation})


def error_text(error: Exception, kit: Path | None = None, fixed: bool = False) -> str:
    """Describe an error for the server, without the site's paths or any third party's text.

    Set `fixed` if the error may depend on a patient. Every error but a refusal then has the same
    text.
    """
    if fixed and not isinstance(error, _INDEPENDENT_ERRORS):
        return FIXED_ERROR
    if is_out_of_memory(error):
        return "it ran out of memory. Lower `batch-size` or `image-size`; `precision` bf16 helps."
    if _is_disk_full(error) or _is_disk_full(error.__cause__):
        return "its disk is full"
    if isinstance(error, MachineError):
        return "its disk or its files have a problem, which `fl-sim site` shows there"
    if not isinstance(error, InputError | FloatingPointError):
        return f"it failed with a {type(error).__name__}, which `fl-sim site` shows there"
    text = str(error).replace(str(kit), "KIT") if kit else str(error)
    return FIXED_ERROR if _ABSOLUTE_PATH.search(text) else text[:2000]


def _is_disk_full(error: BaseException | None) -> bool:
    # The error of safetensors has the system's words, but not its number.
    causes = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT)]
    return isinstance(error, OSError) and any(cause in str(error) for cause in causes)


def _filter_record(record: R, allowed: set[Rule]) -> R:
    rules = RULES.get(type(record), {})
    kept = {
        name: _filter_value(item, allowed) for name, item in record if rules.get(name) in allowed
    }
    return type(record)(**kept)


def _filter_value(value: Any, allowed: set[Rule]) -> Any:
    if isinstance(value, Record):
        return _filter_record(value, allowed)
    if isinstance(value, dict):
        return {key: _filter_value(item, allowed) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_filter_value(item, allowed) for item in value]
    return value
