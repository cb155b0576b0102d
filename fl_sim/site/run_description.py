"""A run described for a site's staff: what the server asks, and what would leave the site."""

import math
from collections.abc import Sequence

from fl_sim.methods.registry import fine_tunes, methods
from fl_sim.privacy.statement import EXACT_SCORES, fine_tuning_warning, guarantee, shares_noise
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import TensorSpec
from fl_sim.settings.fields import Settings
from fl_sim.settings.layers import format_value
from fl_sim.site import provenance
from fl_sim.site.policy import Policy
from fl_sim.site.split import SiteSplit, stored_split
from fl_sim.site.state import SiteState
from fl_sim.tasks.registry import task_for
from fl_sim.training.model_building import assign_roles, build_model, roles_in_scope
from fl_sim.utils.errors import listing

Specs = dict[str, TensorSpec]

_NO_IMAGE_LEAVES = "Stays here: images, file names, patients' ids and each image's result."


def outline_tensors(job: Job) -> Specs | None:
    """List a built-in method's tensors, without fetching weights.

    Return None for any other method, which must not be imported before it is approved.
    """
    if not methods.is_built_in(job.settings):
        return None
    method = methods.create(job.settings)
    model = build_model(method, job, pretrained=False)
    return roles_in_scope(assign_roles(method, model, job), job.settings.scope)


def describe_run(job: Job, tensors: Specs | None, state: SiteState, unit: str) -> str:
    settings, policy, unit = job.settings, state.read_policy(), job.unit_name(unit)
    split = stored_split(state) if policy.epsilon else None
    private = [spec for spec in (tensors or {}).values() if spec.role == "private"]
    kept = f", and private weights ({_size(private)})" if private else ""
    lines = [
        _overview(job),
        _sent_once(settings, split, unit),
        _sent_each_round(settings, tensors),
        _scores_sent(settings, policy, split, unit),
        details_sent(settings, policy),
        f"Stays here: images, file names, each image's prediction{kept}.",
        guarantee(settings, unit),
        fine_tuning_warning(settings, fine_tunes(settings)),
    ]
    if settings.epsilon and not policy.epsilon:
        lines.append("The policy has no `epsilon`, so that holds only against an honest server.")
    if policy.shared_noise and shares_noise(job, state.read_info()["name"]):
        lines.append("The closed-form head's noise is shared with the other sites.")
    if split and policy.epsilon:
        spent, _ = state.read_ledger().spent(policy.epsilon, split.id)
        lines.append(f"Spent before this run: ε = {spent:.3g} of {policy.epsilon:g}.")
    if settings.uses_secagg:
        lines.append("The server sees only the sum of all the sites' updates.")
    elif settings.scope == "federated":
        lines.append("The server sees this site's update.")
    warning = provenance.warning(state)
    if warning:
        lines.append(f"Warning: {warning}")
    return "\n".join(line for line in lines if line)


def _overview(job: Job) -> str:
    settings = job.settings
    arguments = f" ({format_value(settings.method_args)})" if settings.method_args else ""
    weights = f"the weights {settings.weights}" if settings.weights else "random weights"
    rounds = "" if settings.method == "closed-form" else f"rounds = {settings.rounds} and "
    if job.ancestors:
        weights = f"the run {job.ancestors[-1].run}, on {weights}"
    return (
        f"{settings.method}{arguments} on {settings.model}, from {weights}, with {rounds}the sites "
        f"{listing(job.clients, most=30)}."
    )


def _sent_once(settings: Settings, split: SiteSplit | None, unit: str) -> str:
    if split:
        items = [
            f"the class names ({listing(split.classes)})",
            "whether it has volumes or bags",
            f"noised numbers of {unit}s by split",
            "the policy's terms, and what is left of its ε",
        ]
    else:
        items = ["the names of this site's classes", "the size of its images"]
        items.append("whether they are volumes or bags")
        items += ["their numbers by split", "a hash of them"]
        if not settings.epsilon:
            items.append("how any volumes are read")
            items += ["their range of grey levels", "how many test images are copies"]
        elif unit == "patient":
            items.append("its number of training patients")
    if settings.starts_in_closed_form and settings.scope == "federated":
        sums = "noised sum" if settings.epsilon else "count and sum"
        items += [f"each class's {sums} of features", "their second moments"]
    return f"Would leave once: {', '.join(items)}."


def _sent_each_round(settings: Settings, tensors: Specs | None) -> str:
    items = []
    if tensors is None:
        items.append("whichever weights the method shares (it is not imported until you approve)")
    elif settings.method != "closed-form":
        shared = [t for t in tensors.values() if t.role == "shared" and t.kind != "statistic"]
        if shared:
            items.append(f"trained weights ({_size(shared)})")
    if not settings.epsilon:
        items.append("the loss")
    return f"Would leave in each round: {', '.join(items)}." if items else ""


def _scores_sent(settings: Settings, policy: Policy, split: SiteSplit | None, unit: str) -> str:
    if split:
        share = split.test_fraction + split.val_fraction
    else:
        share = settings.subset * (settings.test_fraction + settings.val_fraction)
    whose = f"on about {share:.0%} of its {unit}s"
    if split and not policy.exact_scores:
        when = "at the end, and for validation at each evaluation" if settings.patience else "once"
        what = task_for(settings).noised_tables
        return f"Would leave with noise, {when}: {what} {whose}."
    tables = f", with {task_for(settings).exact_tables}"
    text = f"Would leave exactly: scores {whose}{tables if policy.min_count == 1 else ''}."
    return f"{text}\nThe policy has {EXACT_SCORES}" if split else text


def details_sent(settings: Settings, policy: Policy) -> str:
    """Say how exact scores would be broken down, or return "" if they would not be."""
    if policy.epsilon and not policy.exact_scores:
        return ""
    ways = []
    if settings.positive and (policy.min_count == 1 or policy.allows("evaluate")):
        ways.append(f"for {listing(settings.positive)} against the other classes")
    if policy.allows("evaluate") and policy.min_count == 1:
        ways.append("by patient")
    if settings.subgroups and policy.allows("evaluate") and not policy.epsilon:
        ways.append(f"by {listing(settings.subgroups, most=50)}, with the names of their values")
    return f"Those would leave {', and '.join(ways)} too." if ways else ""


def describe_scoring(job: Job, models: Sequence[Job], policy: Policy) -> str:
    """Describe a request of `fl-sim evaluate`."""
    names = [f"{model.settings.method} on {model.settings.model}" for model in models]
    task = task_for(job.settings)
    lines = [f"scoring {' and '.join(names)} on this site's images, with no training."]
    if policy.epsilon and not policy.exact_scores:
        epsilon = job.settings.epsilon
        lines.append(f"Would leave with noise, at ε = {epsilon:g}: {task.noised_tables}.")
    elif policy.min_count == 1:
        lines.append(f"Would leave exactly: counts, {task.exact_tables}.")
    else:
        lines.append(
            f"Would leave exactly: counts and scores that show none below {policy.min_count}."
        )
    if not policy.epsilon and any(model.examples == "volume" for model in models):
        lines.append("So would how its volumes are read: modality, channel names and plane.")
    lines += [details_sent(job.settings, policy), _NO_IMAGE_LEAVES]
    return "\n".join(filter(None, lines))


def describe_statistics(job: Job, policy: Policy) -> str:
    """Describe a request of `fl-sim data`."""
    how = f"with noise, at ε = {job.settings.epsilon:g}" if policy.epsilon else "exactly"
    return (
        "statistics of this site's data, with no training.\n"
        f"Would leave {how}: the numbers of patients and images, by class and by size, and one "
        f"histogram of all their grey levels.\n{_NO_IMAGE_LEAVES}"
    )


def describe_sharing(run: str) -> str:
    """Describe a request for the site's own model."""
    return (
        f"the model that this site trained alone in the run {run}.\n"
        "Would leave exactly: its trained weights, for the server and the other sites to score. "
        "They can reveal something of the training images."
    )


def _size(tensors: list[TensorSpec]) -> str:
    count = sum(math.prod(spec.shape) for spec in tensors)
    rounded = float(f"{count:.2g}")
    return f"about {rounded:,.0f} numbers"
