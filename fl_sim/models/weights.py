"""Pretrained weights: read, renamed to timm's names, and loaded strictly."""

import argparse
import pickle
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models import Beit, Eva, SwinTransformer, SwinTransformerV2, VisionTransformer
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from fl_sim.models.layers import classifiers, names_of
from fl_sim.models.locations import weights_file
from fl_sim.settings.values import is_pickle
from fl_sim.utils.errors import InputError, listing

Stored = dict[str, Tensor]

_PATCHES = "patch_embed.proj.weight"
_TRANSFORMERS_MARK = "embeddings.cls_token"
_OF_ANOTHER_TASK = re.compile(
    r"(head|head_dist|fc|classifier)\.|decoder|mask_token$|.*num_batches_tracked$"
)
_TELLTALES = {
    "fc_norm.": "add model-args global_pool=avg",
    "ls1.gamma": "add model-args init_values=1",
    "dist_token": "choose a distilled DeiT as `model`",
    "reg_token": "choose a `model` with registers, such as vit_small_patch14_reg4_dinov2",
}
_TRANSFORMERS_TO_TIMM = (
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^embeddings\.", ""),
    (r"mlp\.weights_in", "mlp.fc1"),
    (r"mlp\.weights_out", "mlp.fc2"),
    (r"^encoder\.layer\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention\.", "attn."),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
)
_TRANSFORMERS_UNUSED = ("classifier.", "pooler.")


def read_weights(path: Path) -> Stored:
    _refuse_stand_in(path)
    if is_pickle(path.name):
        stored = dict(_flattened(_unpickled(path), ""))
        if not stored:
            raise InputError(f"{path} holds no named tensors. Save `model.state_dict()`.")
        return stored
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is not a readable safetensors file: {error}.") from error


def _refuse_stand_in(path: Path) -> None:
    """Name the files that a download leaves in the place of the weights."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(64).lstrip().lower()
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, and no weights. Run `git lfs pull`.")
        if start.startswith((b"<!doctype html", b"<html")):
            raise InputError(f"{path} is a web page, and no weights. Download the file itself.")


def _unpickled(path: Path) -> object:
    try:
        # Training scripts often store their flags beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        if not named:
            raise InputError(f"{path} is damaged, or was not written by `torch.save`.") from error
        raise InputError(
            f"{path} is no checkpoint of plain tensors: it also holds a {named[1]}, and loading "
            "that could run code.\nWhere it was made, save only `model.state_dict()`."
        ) from error
    except Exception as error:  # a damaged archive raises all kinds
        if "TorchScript" in str(error):
            raise InputError(
                f"{path} is a TorchScript program, which could run code.\nIf you trust it, save "
                "`torch.jit.load(PATH).state_dict()`."
            ) from error
        raise InputError(f"{path} is not a readable checkpoint: {error}") from error


def _flattened(value: object, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    for key, item in value.items() if isinstance(value, Mapping) else ():
        yield from _flattened(item, f"{name}.{key}" if name else str(key))


def load_weights(network: nn.Module, weights: str, model: str, antialias: bool = True) -> list[str]:
    """Load all but the classifier, which belongs to another task, and return any warnings."""
    head = names_of(network, classifiers(network))
    own = {name: tensor for name, tensor in network.state_dict().items() if name not in head}
    stored = read_weights(weights_file(weights, model))
    if isinstance(network, VisionTransformer):  # DINOv2's training code saves blocks in chunks
        stored = {re.sub(r"\bblocks\.\d+\.(?=\d+\.)", "blocks.", k): v for k, v in stored.items()}
    stored = _unwrapped(stored, own, weights)
    if _TRANSFORMERS_MARK in stored:
        stored = _from_transformers(stored)
    as_stored, patches = stored, [one.get(_PATCHES) for one in (stored, own)]
    try:
        stored = _fitted(stored, network, antialias)
    except (RuntimeError, ValueError, IndexError, KeyError, AssertionError) as error:
        raise InputError(
            f"the weights {weights} do not fit {model}: {error}\n{_remedy(as_stored, own)}"
        ) from error
    stored = {
        k: v for k, v in stored.items() if k in own or not (k in head or _OF_ANOTHER_TASK.match(k))
    }
    stored = {k: _for_three_channels(v, own[k]) if k in own else v for k, v in stored.items()}
    misfits = {
        "missing": [name for name in own if name not in stored],
        "unexpected": [name for name in stored if name not in own],
        "of another shape": [n for n in own if n in stored and own[n].shape != stored[n].shape],
    }
    if found := [f"{kind}: {listing(names, most=3)}" for kind, names in misfits.items() if names]:
        remedy = _remedy(as_stored, own)
        raise InputError(
            f"the weights {weights} do not fit {model} ({'; '.join(found)}).\n{remedy}"
        )
    for name, tensor in own.items():
        tensor.copy_(stored[name])
    sizes = [one.shape[-1] for one in patches if one is not None and one.ndim == 4]
    if len(set(sizes)) < 2:
        return []
    return [
        f"the weights have patches of {sizes[0]} pixels, and were resampled to {model}'s "
        f"{sizes[1]}. If that is a slip, choose the `model` that they were trained as."
    ]


def _unwrapped(stored: Stored, own: Collection[str], weights: str) -> Stored:
    """Without the prefix, such as `module.`, under which most of the network's names stand."""
    wanted, found = {*own, _TRANSFORMERS_MARK}, dict[str, int]()
    for key in stored:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if key[start:] in wanted:
                # A part of a Transformers name can be one of timm's.
                worth = len(own) if key[start:] == _TRANSFORMERS_MARK else 1
                found[key[:start]] = found.get(key[:start], 0) + worth
    most = max(found.values(), default=0)
    if 2 * most <= len(own):  # timm may know this naming, or else the error shows it whole
        return {re.sub(r"^((state_dict|model|module)\.)+", "", k): v for k, v in stored.items()}
    first, *others = [
        {key.removeprefix(prefix): one for key, one in stored.items() if key.startswith(prefix)}
        for prefix in sorted(found, key=len)
        if found[prefix] == most
    ]
    if any(
        not torch.equal(first[k], other[k]) for other in others for k in first.keys() & other.keys()
    ):
        prefixes = listing(f"'{prefix}'" for prefix in found if found[prefix] == most)
        raise InputError(
            f"the weights {weights} hold several networks, under {prefixes}.\n"
            "Save the tensors of the one that you want in a file of their own."
        )
    return first


def _fitted(stored: Stored, network: nn.Module, antialias: bool) -> Stored:
    """timm renames what it knows, and fits positions to the image size."""
    if isinstance(network, VisionTransformer):
        return checkpoint_filter_fn(stored, network, adapt_layer_scale=True, antialias=antialias)
    if isinstance(network, Beit | Eva | SwinTransformer | SwinTransformerV2):
        return dict(sys.modules[type(network).__module__].checkpoint_filter_fn(stored, network))
    return stored


def _for_three_channels(stored: Tensor, own: Tensor) -> Tensor:
    """A first layer that was trained on grey images gets the mean of the three channels."""
    is_grey = stored.ndim == own.ndim == 4 and (stored.shape[1], own.shape[1]) == (1, 3)
    return stored.float().expand(-1, 3, -1, -1) / 3 if is_grey else stored


def _remedy(stored: Stored, own: Stored) -> str:
    blocks = {match[1] for key in stored if (match := re.match(r"blocks\.(\d+)\.", key))}
    advice = "Set `model` to the network that they were trained as"
    if not blocks or _PATCHES not in stored or _PATCHES not in own:
        return f"{advice}, or set `weights` to `pretrained` for this model's own."
    patches = stored[_PATCHES]
    for mark, cure in _TELLTALES.items() if len(patches) == len(own[_PATCHES]) else ():
        if any(mark in name for name in stored) and not any(mark in name for name in own):
            return f"To load them, {cure}."
    own_blocks = {match[1] for key in own if (match := re.match(r"blocks\.(\d+)\.", key))}
    if blocks == own_blocks and patches.shape == own[_PATCHES].shape:
        return (
            "Their width, depth and patches are this model's, so they differ in the parts named "
            "above. Give the `model-args` that they were trained with, or rename those tensors."
        )
    return (
        f"{advice}: a ViT of width {len(patches)} and depth {len(blocks)}, with patches of "
        f"{patches.shape[-1]}. If they came with a config.json, leave `model` out."
    )


def _from_transformers(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in stored.items():
        for pattern, replacement in _TRANSFORMERS_TO_TIMM:
            key = re.sub(pattern, replacement, key)
        if not key.startswith(_TRANSFORMERS_UNUSED):
            renamed[key] = tensor
    for query in [key for key in renamed if ".attn.query." in key]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed for part in parts):
            renamed[query.replace("query", "qkv")] = torch.cat(
                [renamed.pop(part) for part in parts]
            )
    return renamed
