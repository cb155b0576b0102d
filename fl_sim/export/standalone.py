"""An exported model: its folder, and the module that it loads as. Neither needs a run folder."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from fl_sim.aggregation.closed_form import PART
from fl_sim.basics.errors import InputError, MachineError
from fl_sim.basics.files import read_record, require_unused, write_json
from fl_sim.basics.tensor_files import Tensors, load_tensors, save_tensors
from fl_sim.data.batches import Preprocessing, Preprocessor
from fl_sim.data.decoding import UnreadableImageError, from_memory
from fl_sim.data.image_files import read_image
from fl_sim.data.listing import on_disk
from fl_sim.methods.registry import methods
from fl_sim.models.devices import autocast
from fl_sim.objectives.registry import objective_for
from fl_sim.protocol.plan import SERVER, Job, Record
from fl_sim.settings.fields import validate
from fl_sim.training.assembly import build_model, phases_of
from fl_sim.training.closed_form import own_names

EXPORT_FORMAT = 1
_ABOUT, _WEIGHTS = "model.json", "model.safetensors"


def _distinct(classes: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(classes)) < max(2, len(classes)):
        raise ValueError("it should have two or more names, each once")
    return classes


_Side = Annotated[int, Field(ge=1)]


class Origin(Record):
    """Where a model comes from. Release 0.1.0 did not say."""

    run: str | None = None
    round: int | None = None
    finished: bool | None = None
    """Whether that round is a finished run's last."""
    warnings: tuple[str, ...] = ()


class Description(Origin):
    format: int = EXPORT_FORMAT
    method_code: str = ""
    classes: Annotated[tuple[str, ...], AfterValidator(_distinct)]
    stored_size: tuple[_Side, _Side]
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
        self.run, self.round, self.warnings = about.run, about.round, list(about.warnings)
        self._about = about
        self._settings = validate(about.settings)
        job = Job(
            run_id="",
            settings=self._settings,
            classes=about.classes,
            clients=about.clients,
            image_size=about.preprocessing.side,
        )
        method = methods.create(job.settings, method_root or str(Path.cwd()))
        self.network = build_model(method, job, pretrained=False)
        phases = {phase.name: phase for phase in phases_of(method, self.network, job)}
        if about.phase not in phases:
            raise InputError(f"its phase '{about.phase}' is not one of {job.settings.method}'s.")
        if route := phases[about.phase].route:
            if about.client not in (SERVER, *about.clients):
                raise InputError(f"its client '{about.client}' is not one of its clients.")
            route(about.client)
        if about.method_code not in ("", methods.code(job.settings, as_loaded=True)):
            self.warnings.append(f"the method {job.settings.method} has changed since the export.")
        method._trim(self.network)
        if own_names(self.network):
            delattr(self.network, PART)
        for name, tensor in self.network.state_dict().items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise InputError(
                    f"its weights lack {name} {tuple(tensor.shape)}. "
                    "Were its classes, side or settings edited, or was timm changed?"
                )
            tensor.copy_(torch.from_numpy(tensors[name]))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, self._settings.precision):
            logits: Tensor = self.network(images)
        return logits.float()

    def _probabilities(self, images: Tensor) -> Tensor:
        return objective_for(self._settings).probabilities(self(images))

    def _mixed_experts(self) -> list[str]:
        """The clients whose experts it weighs."""
        arguments = self._settings.method_args
        if getattr(self.network, "route", None) != "mixed" or self._settings.method != "a2xp":
            raise InputError(
                "only an A2XP mixer has weights to show, and this model "
                + ("has one expert." if self._settings.method == "a2xp" else "is not one.")
            )
        if arguments.get("mixing") == "random":
            raise InputError("mixing=random draws its weights anew, so it has none to show.")
        return list(self._about.clients[: arguments.get("experts")])

    def _expert_weights(self, images: Tensor) -> Tensor:
        mixer: Any = self.network
        with autocast(images.device, self._settings.precision):
            weights: Tensor = mixer.expert_weights(mixer.embed(images))
        return weights.float()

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
        pixels = decoded.pixels(*self._about.stored_size, self._about.preprocessing.interpolation)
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
        model = ExportedModel(about, load_tensors(folder / _WEIGHTS)[0])
    except MachineError as error:
        raise InputError(str(error)) from error
    except InputError as error:
        raise InputError(f"{folder / _ABOUT}: {error}") from error
    for warning in model.warnings:
        logging.getLogger("fl_sim").warning("%s: %s", folder, warning)
    return model
