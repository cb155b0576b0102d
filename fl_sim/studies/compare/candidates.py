"""The candidates of a comparison: the methods worth trying on a network, cheapest first."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from timm.models import VisionTransformer

from fl_sim.methods.registry import methods
from fl_sim.models.factory import create_network
from fl_sim.models.naming import MINI_MAX_IMAGE_SIZE, fixed_image_size
from fl_sim.runs.plan.defaults import resolve
from fl_sim.settings.fields import RawSettings, Settings, validate
from fl_sim.settings.files import read_preset
from fl_sim.settings.layers import merge
from fl_sim.studies.sweep.grid import Cell, Sweep
from fl_sim.tasks.registry import task_for
from fl_sim.utils.cores import usable_cores
from fl_sim.utils.errors import InputError

WITHOUT_NOISE = " without noise"
"""The end of the name of a private candidate's twin, which shows what privacy costs."""

_COMMON_SETTINGS = {"blind_split": True, "val_fraction": 0.15}
_MAX_POOLED_THREADS = 8
_EVERY_SCOPE = ("federated", "alone", "pooled")


@dataclass(frozen=True)
class _Entry:
    """A method with its own settings. It gives one candidate for each of its scopes."""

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
_WITHOUT_CLOSED_FORM = [
    _Entry("fedavg", _EVERY_SCOPE),
    _Entry("fedbn"),
    _Entry("lora", _EVERY_SCOPE, {"method_args": {"depth": 4}}),
]
"""For a pretrained ViT whose head must be trained. The first two leave the backbone frozen."""


def candidates(given: RawSettings) -> Sweep:
    """List the candidates as a sweep, with a cell for each fold of each.

    The given settings override every candidate's own, and a given `method` joins the list.
    """
    _check_comparable(given)
    own_keys = ("method", "method_args", "candidates", "out")
    common = {key: value for key, value in given.items() if key not in own_keys}
    base = _base_settings(given)
    is_private = validate(given).epsilon is not None
    if is_private:
        base["class_weights"] = "none"
    settings = resolve(validate(merge(base, common, {"method": "fedavg"})))
    entries = _chosen_entries(_entries_for(settings, is_private), given)
    cells = []
    for entry in entries:
        name = f"{entry.method} with {entry.name}" if entry.name else entry.method
        arguments = {}
        if entry.method == given.get("method") and "method_args" in given:
            arguments["method_args"] = given["method_args"]
        for scope in entry.scopes:
            if scope == "pooled" and settings.federation:  # no image leaves a real site
                continue
            own = {"method": entry.method, "scope": scope} | _threads(entry, scope, given)
            raw = merge(base, own, entry.settings, common, arguments)
            cells += _by_fold(name, raw, settings)
            if is_private and scope != "pooled" and not settings.federation:
                plain = raw | {"epsilon": None, "hash_split": True}
                cells += _by_fold(name + WITHOUT_NOISE, plain, settings)
    return Sweep("candidates", entries[0].method, cells)


def _by_fold(name: str, raw: RawSettings, settings: Settings) -> list[tuple[Cell, RawSettings]]:
    varied = {"scope": raw["scope"]}
    if settings.folds == 1:
        return [(Cell(method=name, varied=varied, searched={}, seed=settings.seed), raw)]
    # Drawing each fold's own report would take longer than a closed-form head does.
    return [
        (
            Cell(method=name, varied=varied | {"fold": fold}, searched={}, seed=settings.seed),
            raw | {"fold": fold, "report": False},
        )
        for fold in range(1, settings.folds + 1)
    ]


def _chosen_entries(usual: list[_Entry], given: RawSettings) -> list[_Entry]:
    """Keep the entries that `candidates` names, and add the named methods that have none."""
    named = validate(given).candidates
    entries = [entry for entry in usual if not named or entry.method in named]
    for method in dict.fromkeys([*named, given.get("method")]):
        if method and method not in (entry.method for entry in entries):
            methods.find(validate({"method": method}), str(Path.cwd()))  # it names a misspelling
            entries.append(_Entry(method))
    if not any("alone" in entry.scopes for entry in entries):  # federating needs a baseline
        entries[0] = replace(entries[0], scopes=_EVERY_SCOPE)
    return entries


def _entries_for(settings: Settings, is_private: bool) -> list[_Entry]:
    """Choose the methods that suit the network."""
    with torch.device("meta"):
        image_size = fixed_image_size(settings) or MINI_MAX_IMAGE_SIZE
        network = create_network(settings.model, settings.model_args, 2, image_size)
    is_vit = isinstance(network, VisionTransformer)
    is_pretrained = bool(settings.weights)
    if is_pretrained and not task_for(settings).has_closed_form_head:
        return _WITHOUT_CLOSED_FORM
    entries = []
    if is_pretrained:
        entries.append(_HEAD)
        # A prior moves all of a site's scores alike, so it cannot change the site's AUC.
        if settings.select_by != "auc" and not is_private:
            entries.append(_OWN_PRIOR)
    if is_pretrained and is_private and not is_vit:  # under noise, only a ViT's body can be trained
        return entries
    return entries + _TRAINED[is_pretrained, is_vit]


def _check_comparable(given: RawSettings) -> None:
    """Refuse a task or a setting that a comparison cannot work with."""
    task = task_for(validate(given))
    if not task.comparison:
        raise InputError(
            f"the task {task.name} is not classification or segmentation, which compare can "
            "judge. To compare methods on it, use `fl-sim sweep`."
        )
    if given.get("scope", "federated") != "federated":
        raise InputError("compare runs every scope itself. Leave out `scope`.")
    if given.get("target") or given.get("server_data"):
        raise InputError(
            "compare judges each client on its own images. For an unseen domain, use a sweep."
        )
    if given.get("fold"):
        raise InputError("compare runs every fold itself. Leave out `fold`.")
    if given.get("init_from"):
        raise InputError("compare starts from `weights`. To update a model, use `fl-sim run`.")
    if given.get("method_args") and "method" not in given:
        raise InputError("compare runs several methods. Give the `method` that method-args is for.")


def _base_settings(given: RawSettings) -> RawSettings:
    """Return the settings that every candidate starts from.

    A `model` that comes without `weights` is trained from scratch.
    """
    model = str(given.get("model", ""))
    is_pretrained = not model or model.startswith(("hf-hub:", "hf_hub:"))
    if "weights" in given:
        is_pretrained = bool(given["weights"])
    comparison = task_for(validate(given)).comparison
    assert comparison
    common = _COMMON_SETTINGS | dict(comparison.settings)
    if not is_pretrained:
        return common
    preset = read_preset(comparison.preset) | dict(comparison.preset_changes)
    unwanted = ("method", "weights", "image_size") if model else ("method",)
    return common | {key: value for key, value in preset.items() if key not in unwanted}


def _threads(entry: _Entry, scope: str, given: RawSettings) -> RawSettings:
    """Give a pooled run more threads, since its one party would leave the other cores idle."""
    if (
        scope != "pooled"
        or entry.method == _HEAD.method
        or given.keys() & {"workers", "ray_address"}
    ):
        return {}
    return {"threads": min(usable_cores(), _MAX_POOLED_THREADS)}
