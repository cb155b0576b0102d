"""The settings under which noise and masks keep their promises. Server and site both check."""

from fl_sim.settings.fields import Settings
from fl_sim.settings.spelling import dashed
from fl_sim.utils.errors import InputError, listing

NOISED_METHODS = (
    *("closed-form", "linear-probe", "lora", "ffa-lora", "fedsa-lora", "fedperfix"),
    *("fedperfix-prefix-only", "fedperfix-free-prefix", "fedavg", "fedprox", "fedrep", "fedbn"),
    *("fedbabu", "fedavg-ft", "local", "partial", "vanilla-attention"),
)
TUNED_WITHOUT_NOISE = ("fedbabu", "fedavg-ft")
"""They fine-tune a copy of the model on a client's training images before they score it."""
LEAST_MASKED_SITES = 3
_LEAST_CLIP, _MOST_CLIP = 1e-4, 1e4
_RULES_OF_THE_SUM = ("mean", "fedavgm", "fedadam", "fedyogi")
_EXPERTS = ("a2xp", "meta-prompt")


def require_sound_settings(settings: Settings) -> None:
    # This is no bound on the field, since runs that release 0.2.0 stored must still open.
    if not _LEAST_CLIP <= settings.clip <= _MOST_CLIP:
        raise InputError(
            f"clip = {settings.clip:g} should be from {_LEAST_CLIP:g} to {_MOST_CLIP:,g}. "
            "Outside that range, rounding can undo the clipping or the noise."
        )
    if settings.epsilon and (reason := _against_noise(settings)):
        raise InputError(f"`epsilon` cannot be guaranteed: {reason}")
    if settings.uses_secagg and (reason := _against_masks(settings)):
        raise InputError(f"`secure-aggregation` cannot be used: {reason}")


def _against_noise(settings: Settings) -> str:
    if settings.method not in NOISED_METHODS:
        return (
            f"{settings.method} trains in its own way, which the noise and its accounting do not "
            f"cover. Choose from: {listing(NOISED_METHODS, most=20)}."
        )
    if ":" in settings.model:
        return "a network of your own may let one image affect another's result. Use timm's."
    if settings.compile:
        return "`compile` bypasses the hooks that give each image's gradient. Leave it out."
    if settings.method != "closed-form":
        return (
            "balanced `class-weights` depend on all the labels, without noise. Set it to none."
            if settings.class_weights != "none"
            else ""
        )
    for name, value in settings.method_args.items():
        if name != "temperature" and (name, value) != ("rule", "ridge"):
            return (
                f"{dashed(name)}={value} needs exact counts or statistics. Under noise, the "
                "closed-form head is the ridge rule, and takes only `temperature`."
            )
    return ""


def _against_masks(settings: Settings) -> str:
    if settings.fraction < 1:
        return "two rounds that differ by one site would show its update, so `fraction` must be 1."
    if settings.aggregator not in _RULES_OF_THE_SUM:
        return (
            f"the aggregator {settings.aggregator} may read each site's update, and the server "
            f"gets only their sum. Choose from: {listing(_RULES_OF_THE_SUM)}."
        )
    if settings.method in _EXPERTS:
        return f"each of {settings.method}'s experts comes from one site, so no sum hides it."
    return ""


def require_enough_sites(settings: Settings, sites: int) -> None:
    if settings.uses_secagg and sites < LEAST_MASKED_SITES:
        raise InputError(
            f"`secure-aggregation` needs {LEAST_MASKED_SITES} or more sites, and this run has "
            f"{sites}. With two, either could take its own update from the sum."
        )
