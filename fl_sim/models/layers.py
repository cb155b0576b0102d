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
from timm.models.eva import EvaAttention
from torch import Tensor, nn

from fl_sim.utils.errors import InputError, suggestion

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
RUNNING_NORMS = (*BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
"""The normalization layers that can keep running statistics."""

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
    "attention": (Attention, EvaAttention),
    "mlp": (Mlp, GluMlp, SwiGLU),
}
KINDS = (*_TYPES, "position", "final-norm", "head")
CLASSIFIER_NAME = "classifier_name"
"""The attribute that holds the name of the classifier in a user's own network."""
BACKBONE_NAMES = "backbone_names"
"""The attribute that names a network's tensors below its head, before a method has added any."""
HAS_DP_HOOKS = "has_dp_hooks"
"""The attribute that a layer has while Opacus hooks it. No speed-up may then bypass it."""


def layer_names(model: nn.Module, *kinds: str) -> set[str]:
    """Name the parameters and buffers in some kinds of layer.

    Args:
        model: The model to look in.
        *kinds: Any of "patch", "position", "norm", "attention", "mlp", "final-norm" and "head".

    Returns:
        Keys of `model.state_dict()`, as `Method.private` and `Trainer.fit` take them.

    Raises:
        InputError: If a kind is unknown, or the model has no layer of it. A method that selected
            nothing would silently become FedAvg.
    """
    names: set[str] = set()
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(f"unknown kind of layer '{kind}'. {suggestion(kind, KINDS)}")
        found = names_of(model, _layers(model, kind))
        if not found:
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
    """Return the model's classifiers. Distilled DeiT has two, and other networks have one."""
    if hasattr(model, "get_classifier"):
        heads = model.get_classifier()  # type: ignore[operator]
        return heads if isinstance(heads, tuple) else (heads,)
    if hasattr(model, CLASSIFIER_NAME):
        return (model.get_submodule(getattr(model, CLASSIFIER_NAME)),)
    raise InputError("the model has no `get_classifier()`, which a wrapper must pass on.")


def classifier(model: nn.Module) -> nn.Module:
    """Find the layer that turns a model's features into logits.

    Args:
        model: A timm network, a network of your own, or a wrapper with `get_classifier()`.

    Returns:
        The layer itself, which in most networks is an `nn.Linear`.

    Raises:
        InputError: If the model has no classifier, or has two.
    """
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
    """Return every parameter and persistent buffer by name. They are not copies."""
    return model.state_dict(keep_vars=True)


def names_of(model: nn.Module, parts: Iterable[object]) -> set[str]:
    """Return the names that the tensors of some modules or parameters have in `model`."""
    wanted: set[int] = set()
    for part in parts:
        tensors = tensors_of(part).values() if isinstance(part, nn.Module) else [part]
        wanted.update(map(id, tensors))
    return {name for name, tensor in tensors_of(model).items() if id(tensor) in wanted}


def body_names(model: nn.Module) -> set[str]:
    return set(tensors_of(model)) - layer_names(model, "head")


def backbone_names(model: nn.Module) -> set[str]:
    """Name the tensors that `backbone-lr` is for, in the network and in any copy of it."""
    tensors: list[Tensor] = []
    for network in model.modules():
        names = vars(network).get(BACKBONE_NAMES, ())
        if names:
            tensors += [tensor for name, tensor in tensors_of(network).items() if name in names]
    return names_of(model, tensors)


def overwrite(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copy values, in place, into the model's tensors of the same names."""
    tensors = model.state_dict()
    for name, value in values.items():
        tensors[name].copy_(value.detach())


def add_personal_copy(model: nn.Module) -> nn.Module:
    """Give the model a second copy of itself, leaving its own tensors under timm's names."""
    model.personal = deepcopy(model)
    return model


def personal_copy(model: nn.Module) -> nn.Module:
    return model.get_submodule("personal")


def personal_copies(model: nn.Module) -> list[nn.Module]:
    """List the model's personal copy, if it has one."""
    has_one = type(getattr(model, "personal", None)) is type(model)
    return [personal_copy(model)] if has_one else []


def drop_personal_copy(model: nn.Module) -> None:
    if personal_copies(model):
        del model.personal
