"""An exported model: its folder, and the module that it loads as. Neither needs a run folder."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fl_sim.basics.errors import InputError, MachineError
from fl_sim.basics.files import read_record, require_unused, write_json
from fl_sim.basics.tensor_files import Tensors, load_tensors, save_tensors
from fl_sim.config import validate
from fl_sim.data.batches import Preprocessing, Preprocessor
from fl_sim.data.decoding import UnreadableImageError, from_memory
from fl_sim.data.image_files import read_image
from fl_sim.data.listing import on_disk
from fl_sim.methods.registry import create_method
from fl_sim.methods.workbench import build_model
from fl_sim.models.devices import autocast
from fl_sim.models.layers import drop_twin
from fl_sim.plan import Job, Record

EXPORT_FORMAT = 1
_ABOUT, _WEIGHTS = "model.json", "model.safetensors"


class Description(Record):
    format: int = EXPORT_FORMAT
    classes: tuple[str, ...]
    stored_size: tuple[int, int]
    """The height and width at which training images were held, before resizing to `side`."""
    preprocessing: Preprocessing
    settings: dict[str, object]
    """Those that decide the architecture, and how an image is read."""
    client: str
    phase: str
    clients: tuple[str, ...]
    """For a method with a part for each client; otherwise empty."""


class ExportedModel(nn.Module):
    """Maps a batch of preprocessed images to one logit for each of `classes`."""

    def __init__(self, about: Description, tensors: Tensors, method_root: str = "") -> None:
        super().__init__()
        self.classes: list[str] = list(about.classes)
        self._about = about
        self._settings = validate(about.settings)
        job = Job(
            run_id="",
            settings=self._settings,
            classes=about.classes,
            clients=about.clients,
            image_size=about.preprocessing.side,
        )
        method = create_method(job.settings, method_root or str(Path.cwd()))
        self.network = build_model(method, job, pretrained=False)
        for phase in method._phases(self.network, job):
            if phase.name == about.phase and phase.route:
                phase.route(about.client)
        drop_twin(self.network)
        for name, tensor in self.network.state_dict().items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise InputError(
                    f"the exported weights lack {name} {tuple(tensor.shape)}. Was timm changed?"
                )
            tensor.copy_(torch.from_numpy(tensors[name]))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, self._settings.precision):
            logits: Tensor = self.network(images)
        return logits.float()

    def preprocess(self, image: object) -> Tensor:
        """A path, a PIL image or uint8 pixels, as training saw it: (3, side, side) on the CPU."""
        name = str(image) if isinstance(image, str | os.PathLike) else "the image"
        try:
            if isinstance(image, str | os.PathLike):
                decoded = read_image(on_disk(Path(image), name), self._settings.bit_depth)
            else:
                decoded = from_memory(image, self._settings.bit_depth)
        except UnreadableImageError as error:
            raise InputError(f"{name}: {error}.") from error
        height, width = self._about.stored_size
        pixels = np.array(decoded.image.resize((width, height), Image.Resampling.BILINEAR))
        return Preprocessor(self._about.preprocessing, torch.device("cpu"))(pixels[None])[0]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `fl_sim.load` and `fl-sim predict` read."""
        require_unused(folder := Path(folder))
        save_tensors(
            folder / _WEIGHTS,
            {name: t.cpu().numpy() for name, t in self.network.state_dict().items()},
        )
        write_json(folder / _ABOUT, self._about.model_dump(mode="json"))


def load(folder: str | os.PathLike[str]) -> ExportedModel:
    """The model in a folder that `fl-sim export` or `fl-sim onboard` wrote, in evaluation mode."""
    folder = Path(folder).expanduser()
    if not (folder / _ABOUT).is_file():
        raise InputError(
            f"{folder} is not an exported model: it has no {_ABOUT}. `fl-sim export` makes one."
        )
    about = read_record(folder / _ABOUT, Description, EXPORT_FORMAT)
    try:
        return ExportedModel(about, load_tensors(folder / _WEIGHTS)[0])
    except MachineError as error:
        raise InputError(str(error)) from error
