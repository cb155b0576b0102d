"""What a run promises, in sentences for a privacy officer."""

from fl_sim.privacy.conditions import TUNED_WITHOUT_NOISE
from fl_sim.settings.fields import Settings

NO_GUARANTEE = "This run adds no noise, so it has no differential privacy."


def shares_noise(settings: Settings) -> bool:
    return bool(settings.epsilon and settings.is_masked and settings.starts_in_closed_form)


def promise(settings: Settings, unit: str) -> str:
    if not settings.epsilon:
        return NO_GUARANTEE
    return (
        f"Training is differentially private for each {unit} at a site, with ε at most "
        f"{settings.epsilon:g} and δ = {settings.delta:g} over the whole run."
    )


def of_several(runs: list[Settings]) -> str:
    """Empty if none has noise."""
    if not (noised := [one for one in runs if one.epsilon]):
        return ""
    epsilon, delta = (sum(getattr(one, key) for one in noised) for key in ("epsilon", "delta"))
    which = f"{len(noised)} runs" if len(noised) > 1 else "one run"
    text = (
        f"The {which} with noise {'will' if runs[0].federation else 'would'} spend an "
        f"epsilon of up to {epsilon:g} in all on each site, with a delta of {delta:g}."
    )
    plain = len(runs) - len(noised)
    return text + f" The {plain} without would void that for the same patients." * bool(plain)


def covered(settings: Settings) -> list[str]:
    lines = []
    if settings.epsilon:
        lines.append(
            "Adding or removing one unit of a site's training split changes the probability of "
            "any outcome of training by at most a factor of e to the ε, plus δ. That holds for all "
            "the weights and statistics that the site sends, and for its private weights. A unit "
            "is a patient if the data names patients, and otherwise an image."
        )
    if settings.is_masked:
        lines.append(
            "Each site masks its update, so the server learns only the sum over all the sites. "
            "That hides who sent what, but not what the sum reveals."
        )
    return lines


def outside(settings: Settings) -> list[str]:
    """What leaves a site, or is in its model, with no guarantee."""
    lines = [
        "Each site's class names, its image size, and its numbers of images"
        + " and of training patients. These are treated as public, and set the sampling rate."
        * bool(settings.epsilon),
        "Each site's scores, confusion matrix and histograms on its validation and test images. "
        "They are exact, so those images are not protected.",
    ]
    if not settings.epsilon:
        lines[0] += "."
        lines.append(
            "Each site's training loss, peak memory, range of grey levels and split's hash."
        )
    if settings.patience:
        lines.append("The choice of the reported round, which exact validation scores decide.")
    if warning := about_tuning(settings):
        lines.append(warning[0].upper() + warning[1:])
    return lines


def about_tuning(settings: Settings) -> str:
    if not (settings.epsilon and settings.method in TUNED_WITHOUT_NOISE):
        return ""
    return (
        f"under {settings.method}, each site fine-tunes without noise, so its own model and that "
        "model's scores are outside the guarantee. The shared weights are within it."
    )


def trusted(settings: Settings) -> list[str]:
    lines = []
    if not settings.federation:
        lines.append(
            "This is a simulation. Its noise and masks follow from the seed, to be repeatable, and "
            "whoever knows the seed can remove them. Only real sites keep them secret."
        )
    if settings.epsilon:
        lines.append(
            "Sites add the noise themselves, and the server cannot lessen it. A patient at several "
            "sites spends the sum of their ε, and each further run on those patients adds more."
        )
    if shares_noise(settings):
        lines.append(
            "The closed-form head's noise is shared among the sites. Its ε holds only if every "
            "other site added its share, and keeps that share and its keys from the server."
        )
    if settings.is_masked:
        lines.append(
            "Masks rest on each site having confirmed the others' keys without the server, and on "
            "at least two sites not working with it."
        )
    return [*lines, "This design has had no independent cryptographic review."]


def for_model_card(settings: Settings, unit: str) -> str:
    if not settings.epsilon:
        return ""
    if not unit:
        return (
            "This model was fine-tuned without noise, so it is outside the differential privacy "
            "of its run, and can reveal something of the images that it was tuned on."
        )
    if not settings.federation:
        return (
            f"It was trained in a simulation at ε = {settings.epsilon:g} for each {unit}. That "
            "noise follows from the seed, so it protects nothing from whoever knows the seed."
        )
    shared = " It relies on every site having added its share of the noise." * shares_noise(
        settings
    )
    return f"{promise(settings, unit)}{shared} Scores and any threshold are outside that guarantee."
