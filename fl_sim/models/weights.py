"""Pretrained weights: found, renamed to timm's names, and loaded strictly."""

import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models import VisionTransformer
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from fl_sim.basics.errors import InputError, listing
from fl_sim.models.factory import MINI, timm_config
from fl_sim.models.layers import layer_names

_FILE_NAMES = ("model.safetensors", "open_clip_model.safetensors")
_TRANSFORMERS_TO_TIMM = (
    (r"^(vit|dinov2)\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.", ""),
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
_TRANSFORMERS_UNUSED = ("classifier.", "pooler.", "mask_token")


def weights_file(weights: str, model: str) -> Path:
    """The local safetensors file that the setting `weights` means, downloaded if need be."""
    if weights.lower().endswith(".safetensors"):
        if not Path(weights).is_file():
            raise InputError(f"the weights file {weights} does not exist.")
        return Path(weights)
    if weights == "pretrained":
        repository = None if model == MINI else timm_config(model).hf_hub_id
        if not repository:
            raise InputError(f"{model} has no pretrained weights. Choose a `model` that has.")
        return _download(repository)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights) or weights.endswith(
        (".pt", ".pth", ".bin", ".ckpt")
    ):
        raise InputError(
            f"weights = '{weights}' is not `pretrained`, a Hugging Face repository or a "
            ".safetensors file. Pickled checkpoints could run code, and are never loaded."
        )
    return _download(weights)


def _download(repository: str) -> Path:
    for name in _FILE_NAMES:
        if isinstance(found := try_to_load_from_cache(repository, name), str):
            return Path(found)
    cause = "it has no safetensors file"
    for name in _FILE_NAMES:
        try:
            return Path(hf_hub_download(repository, name))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's client has no common base for its network errors
            cause = str(error).strip().partition("\n")[0]
            break
    raise InputError(
        f"cannot fetch the weights {repository} from Hugging Face: {cause}\n"
        "Check the name and the network, or give a safetensors file as `weights`."
    )


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is not a readable safetensors file: {error}.") from error


def load_weights(network: nn.Module, weights: str, model: str) -> None:
    """Load all but the classifier, which belongs to another task. Any other misfit is an error."""
    stored = read_weights(weights_file(weights, model))
    if any("embeddings.cls_token" in key for key in stored):
        stored = _from_transformers(stored)
    if isinstance(network, VisionTransformer):
        try:
            stored = checkpoint_filter_fn(stored, network)  # also fits positions to the image size
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise InputError(f"the weights {weights} do not fit {model}: {error}") from error
    untyped: Any = network
    head = (
        layer_names(network, "head")
        if untyped.num_classes
        else {"fc.weight", "fc.bias", "head.weight", "head.bias"}
    )
    own = {name: tensor for name, tensor in network.state_dict().items() if name not in head}
    stored = {
        k: v for k, v in stored.items() if k not in head and not k.endswith("num_batches_tracked")
    }
    misfits = {
        "missing": [name for name in own if name not in stored],
        "unexpected": [name for name in stored if name not in own],
        "of another shape": [n for n in own if n in stored and own[n].shape != stored[n].shape],
    }
    if found := [f"{kind}: {listing(names, most=3)}" for kind, names in misfits.items() if names]:
        raise InputError(
            f"the weights {weights} do not fit {model} ({'; '.join(found)}).\n"
            "Set `model` to the network that they were trained as."
        )
    for name, tensor in own.items():
        tensor.copy_(stored[name])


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
