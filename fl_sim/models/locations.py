"""Where the setting `weights` points: a file, a folder, or a repository on Hugging Face."""

import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

from fl_sim.io.files import read_json
from fl_sim.models.naming import MINI, timm_config
from fl_sim.settings.values import is_pickle, is_weights_file, is_weights_path
from fl_sim.utils.errors import InputError, listing

_FILE_NAMES = ("model.safetensors", "open_clip_model.safetensors")
_SHARD_INDEX = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"([\w.-]+)-\d{5}-of-(\d{5})\.safetensors")


def weights_files(weights: str, model: str) -> list[Path]:
    """Return the local file that `weights` means, or all its shards. Download them if need be."""
    file = _weights_file(weights, model)
    return [_existing(file.with_name(name)) for name in _shard_names(file.name)]


def _shard_names(name: str) -> list[str]:
    """List the files of the checkpoint that a file belongs to. Most have only that one."""
    match = _SHARD_NAME.fullmatch(name)
    if not match:
        return [name]
    stem, count = match[1], int(match[2])
    return [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def _weights_file(weights: str, model: str) -> Path:
    if is_weights_path(weights):
        return _existing(Path(weights))
    if weights == "pretrained":
        repository = None if model == MINI else timm_config(model).hf_hub_id
        if not repository:
            raise InputError(f"{model} has no pretrained weights. Choose a `model` that has.")
        return _download(repository)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights):
        raise InputError(
            f"weights = '{weights}' is not `pretrained`, a Hugging Face repository such as "
            "facebook/dinov2-small, or a file or a folder that exists."
        )
    return _download(weights)


def companion_file(weights: str, name: str) -> Path | None:
    """Find a file that is kept with the weights, such as config.json, or return None."""
    if is_weights_path(weights):
        path = Path(weights)
        folder = path if path.is_dir() else path.parent
        file = folder / name
        return file if file.is_file() else None
    with suppress(Exception):  # the hub's client has no common base for its network errors
        found = try_to_load_from_cache(weights, name)
        if found is None or isinstance(found, str):  # else it is known to be absent
            return Path(found or hf_hub_download(weights, name))
    return None


def _existing(file: Path) -> Path:
    if not file.is_file():
        raise InputError(f"the weights file {file} does not exist.")
    return file


def file_in_folder(folder: Path) -> Path:
    """Choose a folder's weights: the file with a usual name, or else its only checkpoint.

    A sharded checkpoint is named by its first shard.
    """
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    for name in (*_FILE_NAMES, "pytorch_model.bin"):
        if (folder / name).is_file():
            return folder / name
    found = [file for file in files if is_weights_file(file.name)]
    found = [file for file in found if file.name == _shard_names(file.name)[0]] or found
    if not found:
        found = [file for file in files if is_pickle(file.name)]
    if len(found) != 1:
        held = listing(file.name for file in found) or "no .safetensors, .pth or .bin file"
        raise InputError(f"the folder {folder} holds {held}. Give one file as `weights`.")
    return found[0]


def _download(repository: str) -> Path:
    for name in _FILE_NAMES:
        cached = try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            return Path(cached)
    is_known_to_be_sharded = isinstance(try_to_load_from_cache(repository, _SHARD_INDEX), str)
    cause = "it has no safetensors file, and another party's pickle is never loaded."
    remedy = "If you trust it, download its checkpoint, and give that file as `weights`."
    for name in (_SHARD_INDEX,) if is_known_to_be_sharded else (*_FILE_NAMES, _SHARD_INDEX):
        try:
            file = _fetch(repository, name)
            return _fetch_shards(repository, file) if name == _SHARD_INDEX else file
        except RemoteEntryNotFoundError:
            continue
        except GatedRepoError:
            cause = "the repository is gated."
            remedy = f"Ask for access at huggingface.co/{repository}, then run `hf auth login`."
        except Exception as error:  # the hub's client has no common base for its network errors
            cause = str(error).strip().partition("\n")[0]
            remedy = "Check the name and the network, or give a file or a folder as `weights`."
        break
    raise InputError(f"cannot fetch the weights {repository} from Hugging Face: {cause}\n{remedy}")


def _fetch(repository: str, name: str) -> Path:
    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))


def _fetch_shards(repository: str, index: Path) -> Path:
    """Download the shards that an index lists, and return the first."""
    first = min(read_json(index)["weight_map"].values())
    if not _SHARD_NAME.fullmatch(first):
        raise InputError(f"its index lists {first}, which is no shard of safetensors.")
    files = [_fetch(repository, name) for name in _shard_names(first)]
    return files[0]
