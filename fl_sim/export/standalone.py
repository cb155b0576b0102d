"""An exported model: its folder, and the module that it loads as. Neither needs a run folder."""

import logging
import os
from pathlib import Path

import torch
from torch import Tensor, nn

from fl_sim.aggregation.closed_form import PART
from fl_sim.data.decoding.grey_levels import Greys, UnreadableImageError
from fl_sim.data.decoding.images import from_memory
from fl_sim.data.preprocessing import Preprocessor
from fl_sim.data.sources.image_files import read_image
from fl_sim.data.sources.listing import on_disk
from fl_sim.export.card import model_card
from fl_sim.export.description import EXPORT_FORMAT, Description
from fl_sim.export.onnx_file import to_onnx
from fl_sim.io.files import read_record, replacing, require_unused, write_json, write_text
from fl_sim.io.tensors import Tensors, load_tensors, save_tensors
from fl_sim.methods.registry import methods
from fl_sim.models import own_network
from fl_sim.models.devices import autocast
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SERVER
from fl_sim.settings.fields import validate
from fl_sim.tasks.registry import task_for
from fl_sim.training.closed_form import own_names
from fl_sim.training.model_building import build_model, phases_of
from fl_sim.utils.code_hashes import may_be_same_code
from fl_sim.utils.errors import InputError, MachineError

_ABOUT, _WEIGHTS, _CARD = "model.json", "model.safetensors", "model-card.md"


class ExportedModel(nn.Module):
    """Maps a batch of preprocessed images to one logit for each of `classes`."""

    def __init__(self, about: Description, tensors: Tensors, method_root: str = "") -> None:
        super().__init__()
        self.classes: list[str] = list(about.classes)
        self._code_warnings: list[str] = []
        self._settings = validate(about.settings | {"dicom_decoding": about.dicom_decoding})
        job = Job(
            run_id="",
            settings=self._settings,
            classes=about.classes,
            clients=about.clients,
            image_size=about.preprocessing.side,
            model_root=str(Path.cwd()) if about.model_code else "",
        )
        task_for(job.settings).check_output_names(about.classes)
        method = methods.create(job.settings, method_root or str(Path.cwd()))
        self.network = build_model(method, job, pretrained=False)
        phases = {phase.name: phase for phase in phases_of(method, self.network, job)}
        if about.phase not in phases:
            raise InputError(f"its phase '{about.phase}' is not one of {job.settings.method}'s.")
        if route := phases[about.phase].route:
            if about.client not in (SERVER, *about.clients):
                raise InputError(f"its client '{about.client}' is not one of its clients.")
            route(about.client)
        if not may_be_same_code(about.method_code, methods.code(job.settings, as_loaded=True)):
            self._code_warnings.append(
                f"the method {job.settings.method} has changed since the export."
            )
        model, arguments = job.settings.model, job.settings.model_args
        if about.model_code != own_network.code_of(model, arguments, len(about.classes)):
            self._code_warnings.append(f"the network {model} has changed since the export.")
        method.prepare_export(self.network)
        if own_names(self.network):
            delattr(self.network, PART)
        for name, tensor in self.network.state_dict().items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise InputError(
                    f"its weights lack {name} {tuple(tensor.shape)}. "
                    "Were its classes, side or settings edited, or was timm changed?"
                )
            tensor.copy_(torch.from_numpy(tensors[name]))
        self.description = about
        self.eval()

    @property
    def description(self) -> Description:
        """Internal: the contents of model.json. Setting it gives the model scores and an origin."""
        return self._about

    @description.setter
    def description(self, about: Description) -> None:
        self._about, point = about, about.operating_point
        self.run, self.round = about.run, about.round
        self.warnings = [*about.warnings, *self._code_warnings]
        self.positive: str | None = point.positive if point else None
        self.threshold: float | None = point.threshold if point else None

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, self._settings.precision):
            logits: Tensor = self.network(images)
        return logits.float()

    def preprocess(self, image: object) -> Tensor:
        """A path, a PIL image or uint8 pixels, as training saw it: (3, side, side) on the CPU."""
        name = str(image) if isinstance(image, str | os.PathLike) else "the image"
        try:
            if isinstance(image, str | os.PathLike):
                decoded = read_image(on_disk(Path(image), name), Greys.of(self._settings))
            else:
                decoded = from_memory(image, Greys.of(self._settings))
        except UnreadableImageError as error:
            raise InputError(f"{name}: {error}.") from error
        pixels = decoded.pixels(*self._about.stored_size, self._about.preprocessing.interpolation)
        return Preprocessor(self._about.preprocessing, torch.device("cpu"))(pixels[None])[0]

    def save(self, folder: str | os.PathLike[str], onnx: bool = False) -> None:
        """Write a folder that `fl_sim.load` and `fl-sim predict` read, with a model card."""
        require_unused(folder := Path(folder))
        about, onnx_error = self._about, None
        if onnx:  # first, so that a network that cannot be converted leaves nothing behind
            program, onnx_error = to_onnx(self.network, about)
            with replacing(folder / "model.onnx") as partial:
                partial.write_bytes(program)
        save_tensors(
            folder / _WEIGHTS,
            {name: t.cpu().numpy() for name, t in self.network.state_dict().items()},
        )
        write_text(folder / _CARD, model_card(about, task_for(self._settings), onnx_error))
        write_json(folder / _ABOUT, about.stored())


def load(folder: str | os.PathLike[str]) -> ExportedModel:
    """The model in a folder that `fl-sim export` or `fl-sim onboard` wrote, in evaluation mode."""
    folder = Path(folder).expanduser()
    if not (folder / _ABOUT).is_file():
        raise InputError(
            f"{folder} is not an exported model: it has no {_ABOUT}. `fl-sim export` makes one."
        )
    about = read_record(folder / _ABOUT, Description, EXPORT_FORMAT)
    try:
        model = ExportedModel(about, load_tensors(folder / _WEIGHTS)[0])
    except MachineError as error:
        raise InputError(str(error)) from error
    except InputError as error:
        raise InputError(f"{folder / _ABOUT}: {error}") from error
    for warning in model.warnings:
        logging.getLogger("fl_sim").warning("%s: %s", folder, warning)
    return model
