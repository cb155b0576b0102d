"""A run's privacy guarantee and its limits, in sentences for a privacy officer."""

import math

from fl_sim.privacy.gaussian import head_noise
from fl_sim.protocol.job import Job
from fl_sim.protocol.lineage import Ancestor
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import listing

NO_GUARANTEE = "This run adds no noise, so it has no differential privacy."
EXACT_SCORES = (
    "exact-scores = true: no ε covers the validation and test patients, whose images an operator "
    "who crafts weights can recover. The training patients stay within the limit."
)


def shares_noise(job: Job, site: str | None = None) -> bool:
    """Say whether a site's guarantee relies on the others' noise, or by default any site's."""
    settings = job.settings
    if not (settings.epsilon and settings.uses_secagg and settings.starts_in_closed_form):
        return False
    sites = [site] if site else job.clients
    return any(name not in job.whole_noise for name in sites)


def guarantee(settings: Settings, unit: str) -> str:
    """State the run's guarantee in one sentence."""
    if not settings.epsilon:
        return NO_GUARANTEE
    return (
        f"Training is differentially private for each {unit} at a site, with ε at most "
        f"{settings.epsilon:g} and δ = {settings.delta:g} over the whole run."
    )


def describe_total_spending(runs: list[Settings]) -> str:
    """Say what the runs spend together, or return "" if none has noise."""
    noised = [settings for settings in runs if settings.epsilon]
    if not noised:
        return ""
    epsilon = sum(settings.epsilon or 0 for settings in noised)
    delta = sum(settings.delta for settings in noised)
    which = f"{len(noised)} runs" if len(noised) > 1 else "one run"
    text = (
        f"The {which} with noise {'will' if runs[0].federation else 'would'} spend an "
        f"epsilon of up to {epsilon:g} in all on each site, with a delta of {delta:g}."
    )
    plain = len(runs) - len(noised)
    if plain:
        text += f" The {plain} without would void that for the same patients."
    return text


def noised_figures_note(plan: Plan) -> str:
    """Name the sites whose sizes or scores are noised, or return "" if there are none."""
    sized, scored = list(plan.job.sizes), plan.sites_with_noised_scores
    marked = {"sizes and scores": sized} if sized == scored else {"sizes": sized, "scores": scored}
    parts = [f"the {what} of {listing(sites)}" for what, sites in marked.items() if sites]
    if not parts:
        return ""
    return f"{' and '.join(parts)} have privacy noise, and count each {plan.privacy_unit} once."


def what_is_covered(plan: Plan) -> list[str]:
    """List what the guarantee covers."""
    settings, lines = plan.settings, []
    if settings.epsilon:
        lines.append(
            "Adding or removing one unit of a site's training split changes the probability of "
            "any outcome of training by at most a factor of e to the ε, plus δ. That holds for all "
            "the weights and statistics that the site sends, and for its private weights. A unit "
            f"is one {plan.job.examples}, or all those with one `group`. A group is called a "
            "patient here; if it is a lesion or a study, a patient who has several is protected "
            "less."
        )
    if plan.sites_with_noised_scores:
        lines.append(
            f"On {listing(plan.sites_with_noised_scores, 30)}, whose policies have `epsilon`, the "
            "same holds for validation and test units, and for the sizes and scores that are sent."
        )
    if settings.uses_secagg:
        lines.append(
            "Each site masks its update, so the server learns only the sum over all the sites. "
            "That hides who sent what, but not what the sum reveals."
        )
    return lines


def what_is_not_covered(plan: Plan, fine_tunes: bool) -> list[str]:
    """List what leaves a site, or is in its model, with no guarantee."""
    settings, everyone = plan.settings, list(plan.split_sizes)

    def whose(sites: list[str]) -> str:
        return "each site" if sites == everyone else listing(sites, 30)

    lines = ["Each site's class names, and how long it takes to reply."]
    exact_sizes = [site for site in everyone if site not in plan.job.sizes]
    if exact_sizes and settings.epsilon:
        lines.append(
            f"The image size, and the numbers of images and of training patients, of "
            f"{whose(exact_sizes)}. They are sent exactly, and set the sampling rate. The "
            "guarantee is for what is sent beside them, as though they were fixed."
        )
    elif exact_sizes:
        lines.append(
            "Each site's image size, numbers of images, training loss, peak memory, range of grey "
            "levels, number of copied test images and split's hash."
        )
    exact_scores = [site for site in everyone if site not in plan.sites_with_noised_scores]
    if exact_scores:
        lines.append(
            f"The scores, confusion matrix and histograms of {whose(exact_scores)}, on validation "
            "and test images. They are exact, so those images are not protected."
        )
        if settings.patience:
            lines.append("The choice of the reported round, which exact validation scores affect.")
    warning = fine_tuning_warning(settings, fine_tunes)
    if warning:
        lines.append(warning[0].upper() + warning[1:])
    return lines


def fine_tuning_warning(settings: Settings, fine_tunes: bool) -> str:
    """Warn that fine-tuning is outside the guarantee, or return "" if that does not apply."""
    if not (settings.epsilon and fine_tunes):
        return ""
    return (
        f"under {settings.method}, each site fine-tunes without noise, so its own model and that "
        "model's scores are outside the guarantee. The shared weights are within it."
    )


def trust_assumptions(plan: Plan) -> list[str]:
    """List the assumptions on which the guarantee rests."""
    settings, lines = plan.settings, []
    unlimited = [site for site in plan.split_sizes if site not in plan.limits]
    if not settings.federation:
        lines.append(
            "This is a simulation. Its noise and masks follow from the seed, to be repeatable, and "
            "whoever knows the seed can remove them. Only real sites keep them secret."
        )
    elif settings.epsilon and unlimited:
        lines.append(
            f"The policies of {listing(unlimited, 30)} have no `epsilon`, so there the guarantee "
            "holds only against a server that follows the protocol."
        )
    if settings.epsilon:
        lines.append(
            "Sites add the noise themselves. Each further run on the same patients spends more. "
            "Where each site adds all its own noise, a patient at several sites spends the sum of "
            "their ε at most."
        )
    if shares_noise(plan.job):
        lines.append(_describe_shared_noise(plan.job))
    if settings.uses_secagg:
        lines.append(
            "Masks rest on each site having confirmed the others' keys without the server, and on "
            "at least two sites not working with it."
        )
    return [*lines, "This design has had no independent cryptographic review."]


def _describe_shared_noise(job: Job) -> str:
    from fl_sim.privacy.accounting import gaussian_epsilon  # most commands need no SciPy

    sites, shift = len(job.clients), 1 / head_noise(job)
    delta = job.settings.delta
    alone = gaussian_epsilon(shift, delta)
    against_a_peer = gaussian_epsilon(shift * math.sqrt(sites / (sites - 1)), delta)
    at_two, at_three = (gaussian_epsilon(k * shift, k * delta) for k in (2, 3))
    sharing = [site for site in job.clients if site not in job.whole_noise]
    whose = "the sites"
    if job.whole_noise:
        whose = f"{listing(sharing, 30)}, while the rest add all their own"
    return (
        f"The closed-form head's noise is shared among {whose}. The head's own ε of {alone:.1f} "
        "holds only if every other site added its share, and keeps that share and its keys from "
        "the server. "
        f"Against an operator who also runs one of the {sites} sites, it is {against_a_peer:.1f}. "
        f"For a patient who is at two sites it is {at_two:.1f}, and at three {at_three:.1f}, "
        "with the sum of those sites' δ."
    )


def describe_spent(ancestor: Ancestor) -> str:
    if ancestor.epsilon:
        where = "" if ancestor.on_sites else ", in a simulation"
        return f"ε = {ancestor.epsilon:g}, δ = {ancestor.delta:g}{where}"
    return "as its card says" if ancestor.has_noise else "no noise, so no guarantee"


def inherited_privacy(job: Job) -> str:
    """Say what the earlier runs mean for this one's guarantee, or return "" if nothing."""
    ancestors, settings = job.ancestors, job.settings
    if not ancestors:
        return ""
    if not settings.epsilon:
        if any(ancestor.has_noise for ancestor in ancestors):
            return "This run added no noise, which voids the earlier guarantee for its patients."
        return ""
    if not all(ancestor.epsilon for ancestor in ancestors):
        return (
            "It descends from a model that has no guarantee, or whose ε is not known, so this ε "
            "covers only the patients who did not train that model."
        )
    epsilon = settings.epsilon + sum(ancestor.epsilon or 0 for ancestor in ancestors)
    delta = settings.delta + sum(ancestor.delta or 0 for ancestor in ancestors)
    return (
        f"For a patient who was in the earlier runs too, they add up to ε = {epsilon:g} and "
        f"δ = {delta:g} at most."
    )


def model_card_guarantee(job: Job, unit: str, is_recalibrated: bool) -> str:
    """State an exported model's guarantee. `unit` is "" if it was fine-tuned without noise."""
    sentences = [*_own_guarantee(job, unit), inherited_privacy(job)]
    if is_recalibrated and unit and job.settings.epsilon:
        sentences.append(
            "It was recalibrated without noise, which puts this export outside the guarantee for "
            "the validation patients. The training patients stay within it."
        )
    return " ".join(filter(None, sentences))


def _own_guarantee(job: Job, unit: str) -> list[str]:
    settings = job.settings
    if not settings.epsilon:
        return []
    if not unit:
        return [
            "This model was fine-tuned without noise, so it is outside the differential privacy "
            "of its run, and can reveal something of the images that it was tuned on."
        ]
    if not settings.federation:
        return [
            f"It was trained in a simulation at ε = {settings.epsilon:g} for each {unit}. That "
            "noise follows from the seed, so it protects nothing from whoever knows the seed."
        ]
    sentences = [guarantee(settings, unit)]
    if shares_noise(job):
        sentences.append("It relies on every site having added its share of the noise.")
    sentences.append(
        "Any threshold, and any sizes or scores that are not marked as noised, are outside that "
        "guarantee."
    )
    return sentences
