"""The dataset.json of nnU-Net and of the Medical Segmentation Decathlon, and their channels."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from fl_sim.data.sources.listing import ImageFile, joined_files
from fl_sim.data.sources.mask_pairs import stem_of
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, listing

DESCRIPTION = "dataset.json"
_CHANNEL = re.compile(r"(.+)_(000[0-9])")
_MAX_CHANNELS = 3


@dataclass(frozen=True)
class Description:
    """What a dataset.json says of a set."""

    labels: dict[int, str] = field(default_factory=dict)
    """The name of each structure, by its number in the masks."""
    modalities: tuple[str, ...] = ()


def read_description(file: ImageFile) -> Description:
    """Read either layout: nnU-Net's labels map a name to a number, and the Decathlon's back."""
    if file.size > limits.TEXT_FILE_BYTES:
        raise InputError(f"{file.name} is over the limit of {limits.TEXT_FILE_BYTES >> 20} MiB.")
    try:
        with file.open() as opened:
            content = json.load(opened)
        labels = dict(_label(*item) for item in content["labels"].items())
        channels = content.get("channel_names") or content.get("modality") or {}
        modalities = tuple(str(channels[key]) for key in sorted(channels))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read the labels in {file.name}: {cause}.") from error
    if len(set(labels.values())) < len(content["labels"]):
        raise InputError(f"{file.name} gives two labels the same name or the same number.")
    return Description({number: labels[number] for number in sorted(labels) if number}, modalities)


def _label(key: str, value: Any) -> tuple[int, str]:
    if isinstance(value, list) or key == "ignore":
        raise ValueError(f"'{key}' is a region or is ignored, and each pixel needs one label")
    number, name = (key, value) if key.isdecimal() and isinstance(value, str) else (value, key)
    if not re.fullmatch(r"[0-9]{1,9}(\.0)?", str(number)):
        raise ValueError(f"the label '{name}' needs a whole number, and has {number!r}")
    return int(float(number)), name


def with_channels(images: list[ImageFile]) -> list[tuple[ImageFile, str]]:
    """Join the files in imagesTr and imagesTs that end in _0000, _0001 and so on, by their case.

    Each image comes with the name of its case, or with "" if it is not named in that way.
    """
    cases = _by_case(images)
    later = {file.name for _, channels in cases.values() for file in channels[1:]}
    joined = []
    for image in images:
        stem, channels = cases.get(image.name, ("", []))
        if len(channels) > 1:
            image = joined_files("channels", image.name, channels)
        if image.name not in later:
            joined.append((image, stem))
    return joined


def _by_case(images: list[ImageFile]) -> dict[str, tuple[str, list[ImageFile]]]:
    """Map the name of each case's first file to the case's name and its channels."""
    cases: dict[tuple[str, str], list[ImageFile]] = {}
    for image in images:
        folder = os.path.dirname(os.path.join(*filter(None, image.location)))
        parts = _CHANNEL.fullmatch(stem_of(image))
        if parts and folder.lower().endswith(("imagestr", "imagests")):
            cases.setdefault((folder, parts[1]), []).append(image)
    most = max(map(len, cases.values()), default=0)
    if most > _MAX_CHANNELS:
        raise InputError(
            f"the images have {most} channels, and a network takes {_MAX_CHANNELS}. Leave some "
            "out, as with `--exclude '*_0003.*'`."
        )
    endings = {case: [stem_of(file)[-4:] for file in files] for case, files in cases.items()}
    usual = max(endings.values(), key=len, default=[])
    lacking = [stem for (_, stem), own in endings.items() if own != usual]
    if lacking:
        raise InputError(
            f"these cases lack one of the channels {listing(usual)}: {listing(lacking)}."
        )
    return {files[0].name: (stem, files) for (_, stem), files in cases.items()}
