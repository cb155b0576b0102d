"""A run in a few sentences for a site's own people: what is asked, and what would leave."""

import math

from fl_sim.basics.errors import listing
from fl_sim.client.policy import Policy
from fl_sim.methods.registry import methods
from fl_sim.privacy.statement import about_tuning, promise, shares_noise
from fl_sim.protocol.plan import Job, TensorSpec
from fl_sim.settings.layers import shown
from fl_sim.training.assembly import build_model, in_scope, label_tensors


def outline_tensors(job: Job) -> dict[str, TensorSpec]:
    """Without fetching any weights."""
    method = methods.create(job.settings, job.method_root)
    model = build_model(method, job, pretrained=False)
    return in_scope(label_tensors(method, model, job), job.settings.scope)


def describe_run(job: Job, tensors: dict[str, TensorSpec], policy: Policy) -> str:
    settings, is_exact = job.settings, not job.settings.epsilon
    arguments = f" ({shown(settings.method_args)})" if settings.method_args else ""
    weights = f"the weights {settings.weights}" if settings.weights else "random weights"
    lines = [
        f"{settings.method}{arguments} on {settings.model}, from {weights}, with rounds = "
        f"{settings.rounds} and the sites {listing(job.clients, most=30)}.",
        "Would leave once: the names of this site's classes, the size of its images, their numbers "
        "by split, "
        + ("their range of grey levels and a hash." if is_exact else "and its number of patients."),
    ]
    if settings.starts_in_closed_form and settings.scope == "federated":
        lines.append(
            f"Would leave once: each class's {'count and ' * is_exact}sum of features, and the "
            "features' second moments."
        )
    shared = [one for one in tensors.values() if one.role == "shared" and one.kind != "statistic"]
    private = [one for one in tensors.values() if one.role == "private"]
    sent = f"trained weights ({_size(shared)}), " * bool(
        shared and settings.method != "closed-form"
    )
    lines.append(
        f"Would leave in each round: {sent}{'the loss, ' * is_exact}exact validation and test "
        "scores."
    )
    if policy.min_count == 1:
        lines.append("Would leave with scores: a confusion matrix and histograms of probabilities.")
    kept = f", and private weights ({_size(private)})" if private else ""
    seen = "only the sum of all the sites' updates" if settings.is_masked else "this site's update"
    return "\n".join(
        [
            *lines,
            f"Stays here: images, file names, each image's prediction{kept}.",
            promise(settings, "patient (or image, without a `group`)"),
            *filter(None, [about_tuning(settings)]),
            *["The closed-form head's noise is shared with the other sites."]
            * shares_noise(settings),
            *[f"The server sees {seen}."] * (settings.scope == "federated"),
        ]
    )


def _size(tensors: list[TensorSpec]) -> str:
    numbers = sum(math.prod(one.shape) for one in tensors)
    return f"about {float(f'{numbers:.2g}'):,.0f} numbers"
