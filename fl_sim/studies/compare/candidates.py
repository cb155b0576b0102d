"""Which methods are worth trying on a network, cheapest first."""

from dataclasses import dataclass, field

import torch
from timm.models import VisionTransformer

from fl_sim.models.factory import create_network
from fl_sim.models.naming import MINI_MOST_SIDE, fixed_side
from fl_sim.runs.plan.defaults import resolve
from fl_sim.settings.fields import RawSettings, validate
from fl_sim.settings.files import read_preset
from fl_sim.settings.layers import merge
from fl_sim.studies.sweep.grid import Cell, Sweep
from fl_sim.utils.cores import usable_cores
from fl_sim.utils.errors import InputError

_FOR_ANY = {
    "blind_split": True,
    "val_fraction": 0.15,
    "select_by": "auc",
    "class_weights": "balanced",
}
_PRETRAINED_ROUNDS = 5
_MOST_POOLED_THREADS = 8
_EVERY_SCOPE = ("federated", "alone", "pooled")


@dataclass(frozen=True)
class _Entry:
    method: str
    scopes: tuple[str, ...] = ("federated",)
    settings: RawSettings = field(default_factory=dict)
    name: str = ""


_HEAD = _Entry("closed-form", _EVERY_SCOPE)
_OWN_PRIOR = _Entry("closed-form", settings={"method_args": {"prior": "own"}}, name="own prior")
# By whether the network is pretrained, and whether it is a ViT.
_TRAINED = {
    (True, True): [
        _Entry("fedperfix-prefix-only", settings={"lr": 1e-3, "method_args": {"hidden": 32}}),
        _Entry("lora", _EVERY_SCOPE),
    ],
    (True, False): [
        _Entry("fedbn", settings={"lr": 1e-4}),
        _Entry("fedavg", _EVERY_SCOPE, {"lr": 1e-4}),
    ],
    (False, True): [_Entry("fedrep"), _Entry("fedperfix"), _Entry("fedavg", _EVERY_SCOPE)],
    (False, False): [_Entry("fedrep"), _Entry("fedavg", _EVERY_SCOPE)],
}


def candidates(given: RawSettings) -> Sweep:
    """What was given overrides every candidate's own settings, and a `method` joins the list."""
    _refuse_what_is_compared(given)
    common = {key: one for key, one in given.items() if key not in ("method", "method_args", "out")}
    is_noised = validate(given).epsilon is not None
    base = _recipe(given) | ({"class_weights": "none"} if is_noised else {})
    settings = resolve(validate(merge(base, common, {"method": "fedavg"})))
    with torch.device("meta"):
        side = fixed_side(settings) or MINI_MOST_SIDE
        network = create_network(settings.model, settings.model_args, 2, side)
    entries = [_HEAD] if settings.weights else []
    # A prior moves all of a site's scores alike, so it cannot change the site's AUC.
    has_prior = settings.weights and settings.select_by != "auc" and not is_noised
    entries += [_OWN_PRIOR] if has_prior else []
    is_vit = isinstance(network, VisionTransformer)
    if is_vit or not (is_noised and entries):  # under noise, only a ViT's body can be trained
        entries += _TRAINED[bool(settings.weights), is_vit]
    if "method" in given and given["method"] not in (entry.method for entry in entries):
        entries.append(_Entry(given["method"]))
    cells = []
    for entry in entries:
        asked = entry.method == given.get("method")
        arguments = (
            {"method_args": given["method_args"]} if asked and "method_args" in given else {}
        )
        for scope in entry.scopes:
            if not (scope == "pooled" and settings.federation):
                own = {"method": entry.method, "scope": scope} | _threads(entry, scope, given)
                name = " with ".join(filter(None, [entry.method, entry.name]))
                cell = Cell(method=name, varied={"scope": scope}, searched={}, seed=settings.seed)
                cells.append((cell, merge(base, own, entry.settings, common, arguments)))
    return Sweep("candidates", entries[0].method, cells)


def _refuse_what_is_compared(given: RawSettings) -> None:
    if given.get("scope", "federated") != "federated":
        raise InputError("compare runs every scope itself. Leave out `scope`.")
    if given.get("target") or given.get("server_data"):
        raise InputError(
            "compare judges each client on its own images. For an unseen domain, use a sweep."
        )
    if given.get("method_args") and "method" not in given:
        raise InputError("compare runs several methods. Give the `method` that method-args is for.")


def _recipe(given: RawSettings) -> RawSettings:
    """A `model` that comes without `weights` is trained from its first values."""
    model = str(given.get("model", ""))
    if not given.get("weights", not model or model.startswith(("hf-hub:", "hf_hub:"))):
        return dict(_FOR_ANY)
    recipe = read_preset("pretrained") | {"rounds": _PRETRAINED_ROUNDS}
    unwanted = ("method", *("weights", "image_size") * bool(model))
    return _FOR_ANY | {key: value for key, value in recipe.items() if key not in unwanted}


def _threads(entry: _Entry, scope: str, given: RawSettings) -> RawSettings:
    """One pooled party would leave the other cores idle."""
    if scope != "pooled" or entry is _HEAD or given.keys() & {"workers", "ray_address"}:
        return {}
    return {"threads": min(usable_cores(), _MOST_POOLED_THREADS)}
