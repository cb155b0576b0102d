"""Checks that the settings allow DP-SGD and secure aggregation. Server and sites both run them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fl_sim.settings.fields import Settings
from fl_sim.settings.spelling import dashed
from fl_sim.utils.errors import InputError, listing

MIN_SECAGG_SITES = 3
_MIN_CLIP, _MAX_CLIP = 1e-4, 1e4

if TYPE_CHECKING:
    from fl_sim.aggregation.aggregator import Aggregator
    from fl_sim.training.method import Method

Methods = Mapping[str, type["Method"]]
Aggregators = Mapping[str, type["Aggregator"]]


def require_sound_settings(settings: Settings, methods: Methods, aggregators: Aggregators) -> None:
    """Refuse settings that would break a guarantee, by what the built-in classes declare."""
    # The field itself has no such bounds, since runs that release 0.2.0 stored must still open.
    if not _MIN_CLIP <= settings.clip <= _MAX_CLIP:
        raise InputError(
            f"clip = {settings.clip:g} should be from {_MIN_CLIP:g} to {_MAX_CLIP:,g}. "
            "Outside that range, rounding can undo the clipping or the noise."
        )
    if settings.epsilon:
        reason = _why_not_dp(settings, methods)
        if reason:
            raise InputError(f"`epsilon` cannot be guaranteed: {reason}")
    if settings.uses_secagg:
        reason = _why_not_secagg(settings, methods, aggregators)
        if reason:
            raise InputError(f"`secure-aggregation` cannot be used: {reason}")


def _why_not_dp(settings: Settings, methods: Methods) -> str:
    supported = [name for name, method in methods.items() if method.supports_dp]
    if settings.method not in supported:
        return (
            f"{settings.method} trains in its own way, which the noise and its accounting do not "
            f"cover. Choose from: {listing(supported, most=20)}."
        )
    if ":" in settings.model:
        return "a network of your own may let one image affect another's result. Use timm's."
    if settings.own_augmentation:
        return "an `augment` of your own may let one image affect another. Use the built-in ones."
    if settings.client_sampler != "uniform":
        return "each site's cost is counted for uniform sampling. Leave out `client-sampler`."
    if settings.compile:
        return "`compile` bypasses the hooks that give each image's gradient. Leave it out."
    if settings.method != "closed-form":
        if settings.class_weights != "none":
            return (
                "balanced `class-weights` depend on all the labels, without noise. Set it to none."
            )
        return ""
    for name, value in settings.method_args.items():
        if name != "temperature" and (name, value) != ("rule", "ridge"):
            return (
                f"{dashed(name)}={value} needs exact counts or statistics. Under noise, the "
                "closed-form head is the ridge rule, and takes only `temperature`."
            )
    return ""


def _why_not_secagg(settings: Settings, methods: Methods, aggregators: Aggregators) -> str:
    if settings.client_sampler != "uniform":
        return "every site must be in every round, so leave out `client-sampler`."
    if settings.fraction < 1:
        return "two rounds that differ by one site would show its update, so `fraction` must be 1."
    supported = [name for name, kind in aggregators.items() if kind.supports_secure_aggregation]
    if settings.aggregator not in supported:
        return (
            f"the aggregator {settings.aggregator} may read each site's update, and the server "
            f"gets only their sum. Choose from: {listing(supported)}."
        )
    if settings.method in methods and not methods[settings.method].supports_secure_aggregation:
        return f"{settings.method} needs a tensor that comes from one site, so no sum hides it."
    return ""


def require_enough_sites(settings: Settings, sites: int) -> None:
    if settings.uses_secagg and sites < MIN_SECAGG_SITES:
        raise InputError(
            f"`secure-aggregation` needs {MIN_SECAGG_SITES} or more sites, and this run has "
            f"{sites}. With two, either could take its own update from the sum."
        )
