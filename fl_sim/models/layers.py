"""Selecting tensors by the type or the role of their layer, never by a part of their name."""

from collections.abc import Iterable, Mapping
from copy import deepcopy

from timm.layers import (
    Attention,
    DropBlock2d,
    DropPath,
    GluMlp,
    Mlp,
    PatchDropout,
    PatchEmbed,
    RmsNorm,
    RmsNorm2d,
    SwiGLU,
)
from torch import Tensor, nn

from fl_sim.utils.errors import InputError, suggestion

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
RUNNING_NORMS = (*BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
"""Those that can keep running statistics."""

_TYPES: dict[str, tuple[type[nn.Module], ...]] = {
    "patch": (PatchEmbed,),
    "norm": (
        *RUNNING_NORMS,
        nn.LayerNorm,
        nn.GroupNorm,
        nn.RMSNorm,
        RmsNorm,
        RmsNorm2d,
    ),
    "attention": (Attention,),
    "mlp": (Mlp, GluMlp, SwiGLU),
}
KINDS = (*_TYPES, "position", "final-norm", "head")
CLASSIFIER_NAME = "classifier_name"
"""The attribute in which a user's own network is told which of its layers that is."""
HOOKED = "gives_gradients_by_image"
"""The attribute that marks a layer whose `forward` no speed-up may bypass for now."""


def layer_names(model: nn.Module, *kinds: str) -> set[str]:
    """The names of the parameters and buffers in the given kinds of layer.

    The kinds are patch, position, norm, attention, mlp, final-norm and head. One that the model
    lacks is an error, since a method that selects nothing would silently become FedAvg.
    """
    names: set[str] = set()
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(f"unknown kind of layer '{kind}'. {suggestion(kind, KINDS)}")
        if not (found := names_of(model, _layers(model, kind))):
            raise InputError(
                f"the model has no {kind} layers. Choose a model that has, such as a ViT."
            )
        names |= found
    return names


def _layers(model: nn.Module, kind: str) -> list[object]:
    if kind == "head":
        return list(classifiers(model))
    if kind == "position":
        return [getattr(model, "pos_embed", None)]
    if kind == "final-norm":
        return [getattr(model, "norm", None), getattr(model, "fc_norm", None)]
    return [module for module in model.modules() if isinstance(module, _TYPES[kind])]


def classifiers(model: nn.Module) -> tuple[nn.Module, ...]:
    """Distilled DeiT has two."""
    if not hasattr(model, "get_classifier"):
        if hasattr(model, CLASSIFIER_NAME):
            return (model.get_submodule(getattr(model, CLASSIFIER_NAME)),)
        raise InputError("the model has no `get_classifier()`, which a wrapper must pass on.")
    heads = model.get_classifier()  # type: ignore[operator]
    return heads if isinstance(heads, tuple) else (heads,)


def classifier(model: nn.Module) -> nn.Module:
    head, *others = classifiers(model)
    if others:
        raise InputError("it needs a network with one classifier, and this one has two.")
    return head


def has_random_layers(model: nn.Module) -> bool:
    return any(
        isinstance(module, DropPath | DropBlock2d | PatchDropout)
        or (isinstance(module, nn.Dropout) and module.p)
        for module in model.modules()
    )


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and stored buffer: the live ones, not copies."""
    return model.state_dict(keep_vars=True)


def names_of(model: nn.Module, parts: Iterable[object]) -> set[str]:
    """The names under which `model` holds the tensors of some of its modules or parameters."""
    wanted: set[int] = set()
    for part in parts:
        wanted.update(map(id, tensors_of(part).values() if isinstance(part, nn.Module) else [part]))
    return {name for name, tensor in tensors_of(model).items() if id(tensor) in wanted}


def body_names(model: nn.Module) -> set[str]:
    return set(tensors_of(model)) - layer_names(model, "head")


def overwrite(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    own = model.state_dict()
    for name, value in values.items():
        own[name].copy_(value.detach())


def add_twin(model: nn.Module) -> nn.Module:
    """Give the model a second copy of itself, leaving its own tensors under timm's names."""
    model.personal = deepcopy(model)
    return model


def twin(model: nn.Module) -> nn.Module:
    return model.get_submodule("personal")


def drop_twin(model: nn.Module) -> None:
    if type(getattr(model, "personal", None)) is type(model):
        del model.personal
