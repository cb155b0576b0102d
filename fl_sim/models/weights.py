"""Reading pretrained weights, renaming them to timm's names, and loading them strictly."""

import argparse
import math
import pickle
import re
import sys
from collections import Counter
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
from fl_sim.models.locations import weights_files
from fl_sim.models.transformers_names import IDENTIFYING_KEYS, StateDict, to_timm_names
from fl_sim.settings.values import is_pickle
from fl_sim.utils.errors import InputError, listing

_PATCH_WEIGHT = "patch_embed.proj.weight"
_TASK_SPECIFIC = re.compile(
    r"(head|head_dist|fc|classifier)\.|decoder|mask_token$|.*num_batches_tracked$"
)
_REMEDY_BY_KEY = {
    "fc_norm.": "add model-args global_pool=avg",
    "ls1.gamma": "add model-args init_values=1",
    "dist_token": "choose a distilled DeiT as `model`",
    "reg_token": "choose a `model` with registers, such as vit_small_patch14_reg4_dinov2",
}


def read_weights(path: Path) -> StateDict:
    _refuse_placeholder(path)
    if is_pickle(path.name):
        stored = dict(_flattened(_unpickled(path), ""))
        if not stored:
            raise InputError(f"{path} holds no named tensors. Save `model.state_dict()`.")
        return stored
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is not a readable safetensors file: {error}.") from error


def _refuse_placeholder(path: Path) -> None:
    """Raise an InputError for the files that a failed download leaves instead of weights."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(64).lstrip().lower()
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        if start.startswith((b"<!doctype html", b"<html")):
            raise InputError(f"{path} is a web page, not weights. Download the file itself.")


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
            f"{path} is not a checkpoint of plain tensors: it also holds a {named[1]}, and loading "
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
    """Yield the tensors in nested mappings, under dotted names."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}" if name else str(key))


def load_weights(network: nn.Module, weights: str, model: str, antialias: bool = True) -> list[str]:
    """Load all but the classifier, which belongs to another task, and return any warnings."""
    head = names_of(network, classifiers(network))
    wanted = {name: tensor for name, tensor in network.state_dict().items() if name not in head}
    stored: StateDict = {}
    for file in weights_files(weights, model):
        stored |= read_weights(file)
    stored = _with_timm_names(stored, network, wanted, weights)
    try:
        adapted = _adapt_with_timm(stored, network, antialias)
    except (RuntimeError, ValueError, IndexError, KeyError, AssertionError) as error:
        raise InputError(
            f"the weights {weights} do not fit {model}: {error}\n{_remedy(stored, wanted)}"
        ) from error
    values = {}
    for name, tensor in adapted.items():
        if name in wanted:
            values[name] = _for_three_channels(tensor, wanted[name])
        elif name not in head and not _TASK_SPECIFIC.match(name):
            values[name] = tensor
    values = _with_new_final_norm(values, wanted)
    mismatches = _describe_mismatches(values, wanted)
    if mismatches:
        remedy = _remedy(stored, wanted)
        if Path(weights).with_name("model.json").is_file():
            remedy = "They are an export's. To go on from it, give its folder as `init-from`."
        raise InputError(f"the weights {weights} do not fit {model} ({mismatches}).\n{remedy}")
    for name, tensor in wanted.items():
        tensor.copy_(values[name])
    return _patch_size_warnings(stored, wanted, model)


def _with_timm_names(
    stored: StateDict, network: nn.Module, wanted: StateDict, weights: str
) -> StateDict:
    if isinstance(network, VisionTransformer):  # DINOv2's training code saves blocks in chunks
        chunk = re.compile(r"\bblocks\.\d+\.(?=\d+\.)")
        stored = {chunk.sub("blocks.", name): tensor for name, tensor in stored.items()}
    return to_timm_names(_strip_prefix(stored, wanted, weights))


def _with_new_final_norm(values: StateDict, wanted: StateDict) -> StateDict:
    """Start the norm after average pooling afresh, as MAE and RETFound do when they fine-tune.

    Pretraining's own final norm came before the pooling, and such a network does not have it.
    """
    new = {name: tensor for name, tensor in wanted.items() if name.startswith("fc_norm.")}
    old = {name for name in values if name.startswith("norm.") and name not in wanted}
    if not new or not old or new.keys() & values.keys():
        return values
    return {name: tensor for name, tensor in values.items() if name not in old} | new


def _describe_mismatches(values: StateDict, wanted: StateDict) -> str:
    common = [name for name in wanted if name in values]
    problems = {
        "missing": [name for name in wanted if name not in values],
        "unexpected": [name for name in values if name not in wanted],
        "of another shape": [name for name in common if wanted[name].shape != values[name].shape],
    }
    return "; ".join(
        f"{problem}: {listing(names, most=3)}" for problem, names in problems.items() if names
    )


def _patch_size_warnings(stored: StateDict, wanted: StateDict, model: str) -> list[str]:
    kernels = (stored.get(_PATCH_WEIGHT), wanted.get(_PATCH_WEIGHT))
    sizes = [kernel.shape[-1] for kernel in kernels if kernel is not None and kernel.ndim == 4]
    if len(set(sizes)) < 2:
        return []
    return [
        f"the weights have patches of {sizes[0]} pixels, and were resampled to {model}'s "
        f"{sizes[1]}. If that is a mistake, choose the `model` that they were trained as."
    ]


def _strip_prefix(stored: StateDict, wanted: Collection[str], weights: str) -> StateDict:
    """Remove the prefix, such as `module.`, that most of the network's names have in the file."""
    matches = _matches_by_prefix(stored, wanted)
    most = max(matches.values(), default=0)
    if 2 * most <= len(wanted):  # timm may know this naming, or else the error shows it whole
        wrappers = re.compile(r"^((state_dict|model|module)\.)+")
        return {wrappers.sub("", name): tensor for name, tensor in stored.items()}
    best = [prefix for prefix, count in matches.items() if count == most]
    first, *others = [_under_prefix(stored, prefix) for prefix in sorted(best, key=len)]
    for other in others:
        if not all(torch.equal(first[name], other[name]) for name in first.keys() & other.keys()):
            prefixes = listing(f"'{prefix}'" for prefix in best)
            raise InputError(
                f"the weights {weights} hold several networks, under {prefixes}.\n"
                "Save the tensors of the one that you want in a file of their own."
            )
    return first


def _matches_by_prefix(stored: StateDict, wanted: Collection[str]) -> Counter[str]:
    """Count, for each prefix, the wanted names that the file has after it."""
    matches = Counter[str]()
    for key in stored:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        for start in starts:
            prefix, name = key[:start], key[start:]
            if name in IDENTIFYING_KEYS:
                # It counts for all, since the end of a Transformers name can be one of timm's.
                matches[prefix] += len(wanted)
            elif name in wanted:
                matches[prefix] += 1
    return matches


def _under_prefix(stored: StateDict, prefix: str) -> StateDict:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in stored.items()
        if name.startswith(prefix)
    }


def _adapt_with_timm(stored: StateDict, network: nn.Module, antialias: bool) -> StateDict:
    """Let timm rename the tensors that it knows, and fit the positions to the image size."""
    if isinstance(network, VisionTransformer):
        return checkpoint_filter_fn(stored, network, adapt_layer_scale=True, antialias=antialias)
    if isinstance(network, Beit | Eva | SwinTransformer | SwinTransformerV2):
        return dict(sys.modules[type(network).__module__].checkpoint_filter_fn(stored, network))
    return stored


def _for_three_channels(stored: Tensor, wanted: Tensor) -> Tensor:
    """Make a first layer that was trained on grey images act on the mean of three channels."""
    is_grey = stored.ndim == wanted.ndim == 4 and (stored.shape[1], wanted.shape[1]) == (1, 3)
    return stored.float().expand(-1, 3, -1, -1) / 3 if is_grey else stored


def _block_numbers(names: Collection[str]) -> set[str]:
    matches = (re.match(r"blocks\.(\d+)\.", name) for name in names)
    return {match[1] for match in matches if match}


def _has_packed_swiglu(tensors: StateDict) -> bool:
    """Say whether the MLP's first layer computes both a gate and a value."""
    first = tensors.get("blocks.0.mlp.fc1.weight")
    second = tensors.get("blocks.0.mlp.fc2.weight")
    return first is not None and second is not None and len(first) == 2 * second.shape[-1]


def _remedy(stored: StateDict, wanted: StateDict) -> str:
    """Advise on how to load weights that do not fit the network."""
    blocks = _block_numbers(stored)
    advice = "Set `model` to the network that they were trained as"
    if not blocks or _PATCH_WEIGHT not in stored or _PATCH_WEIGHT not in wanted:
        return f"{advice}, or set `weights` to `pretrained` for this model's own."
    patches = stored[_PATCH_WEIGHT]
    has_same_width = len(patches) == len(wanted[_PATCH_WEIGHT])
    if has_same_width:
        if _has_packed_swiglu(stored) and not _has_packed_swiglu(wanted):
            hidden = len(stored["blocks.0.mlp.fc1.weight"])
            ratio = math.ceil(1e5 * hidden / len(patches)) / 1e5  # timm rounds the product down
            return f"To load them, add model-args mlp_layer=SwiGLUPacked,mlp_ratio={ratio}."
        for part, remedy in _REMEDY_BY_KEY.items():
            if any(part in name for name in stored) and not any(part in name for name in wanted):
                return f"To load them, {remedy}."
    if blocks == _block_numbers(wanted) and patches.shape == wanted[_PATCH_WEIGHT].shape:
        return (
            "Their width, depth and patches are this model's, so they differ in the parts named "
            "above. Give the `model-args` that they were trained with, or rename those tensors."
        )
    return (
        f"{advice}: a ViT of width {len(patches)} and depth {len(blocks)}, with patches of "
        f"{patches.shape[-1]}. If they came with a config.json, leave `model` out."
    )
