"""A run in a few sentences for a site's own people: what is asked, and what would leave."""

import math

from fl_sim.basics.errors import listing
from fl_sim.client.policy import Policy
from fl_sim.methods.registry import methods
from fl_sim.privacy.statement import about_tuning, promise, shares_noise
from fl_sim.protocol.plan import Job, TensorSpec
from fl_sim.settings.fields import Settings
from fl_sim.settings.layers import shown
from fl_sim.training.assembly import build_model, in_scope, label_tensors


def outline_tensors(job: Job) -> dict[str, TensorSpec]:
    """Without fetching any weights."""
    method = methods.create(job.settings, job.method_root)
    model = build_model(method, job, pretrained=False)
    return in_scope(label_tensors(method, model, job), job.settings.scope)


def describe_run(
    job: Job, tensors: dict[str, TensorSpec], policy: Policy, unit: str, epsilon_left: float | None
) -> str:
    settings = job.settings
    arguments = f" ({shown(settings.method_args)})" if settings.method_args else ""
    weights = f"the weights {settings.weights}" if settings.weights else "random weights"
    rounds = f"rounds = {settings.rounds} and " * (settings.method != "closed-form")
    private = [one for one in tensors.values() if one.role == "private"]
    kept = f", and private weights ({_size(private)})" if private else ""
    seen = "only the sum of all the sites' updates" if settings.is_masked else "this site's update"
    lines = [
        f"{settings.method}{arguments} on {settings.model}, from {weights}, with {rounds}the sites "
        f"{listing(job.clients, most=30)}.",
        *_what_leaves(settings, tensors, policy, unit),
        f"Stays here: images, file names, each image's prediction{kept}.",
        promise(settings, unit),
        about_tuning(settings),
        "The closed-form head's noise is shared with the other sites." * shares_noise(settings),
        ""
        if epsilon_left is None
        else f"Left of the policy's ε before this run: {epsilon_left:g}.",
        f"The server sees {seen}." * (settings.scope == "federated"),
    ]
    return "\n".join(filter(None, lines))


def _what_leaves(
    settings: Settings, tensors: dict[str, TensorSpec], policy: Policy, unit: str
) -> list[str]:
    is_exact = not settings.epsilon
    once = ["the names of this site's classes", "the size of its images", "their numbers by split"]
    once += ["their range of grey levels"] * is_exact + ["a hash of them"]
    once += ["its number of training patients"] * (not is_exact and unit == "patient")
    once += ["what is left of its ε"] * bool(policy.epsilon)
    if settings.starts_in_closed_form and settings.scope == "federated":
        once += [f"each class's {'count and ' * is_exact}sum of features", "their second moments"]
    shared = [one for one in tensors.values() if one.role == "shared" and one.kind != "statistic"]
    each = [f"trained weights ({_size(shared)})"] * bool(
        shared and settings.method != "closed-form"
    )
    each += ["the loss"] * is_exact
    tables = ", with confusion matrices and histograms of probabilities" * (policy.min_count == 1)
    scored = settings.subset * (settings.test_fraction + settings.val_fraction)
    return [
        f"Would leave once: {', '.join(once)}.",
        f"Would leave in each round: {', '.join(each)}." * bool(each),
        f"Would leave exactly: scores on about {scored:.0%} of its {unit}s{tables}.",
    ]


def _size(tensors: list[TensorSpec]) -> str:
    numbers = sum(math.prod(one.shape) for one in tensors)
    return f"about {float(f'{numbers:.2g}'):,.0f} numbers"
