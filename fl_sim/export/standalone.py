"""The exported model, and how it is saved and loaded. It needs no run folder."""

import logging
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fl_sim.data.decoding.decoded import UnreadableImageError
from fl_sim.data.decoding.grey_levels import IntensityScaling
from fl_sim.data.decoding.images import from_memory
from fl_sim.data.decoding.slices import Slicing
from fl_sim.data.preprocessing import Preprocessor
from fl_sim.data.sources.examples import Example, read_example, read_image
from fl_sim.data.sources.listing import ImageFile, on_disk
from fl_sim.export.card import model_card
from fl_sim.export.inputs import find_inputs
from fl_sim.export.onnx_file import to_onnx
from fl_sim.io.files import replacing, require_unused, write_json, write_text
from fl_sim.io.tensors import Tensors, load_tensors, save_tensors
from fl_sim.methods.registry import methods
from fl_sim.models import own_network
from fl_sim.models.bag_pooling import image_weights, pool
from fl_sim.models.devices import autocast
from fl_sim.models.export_format import (
    DESCRIPTION_FILE,
    WEIGHTS_FILE,
    Description,
    read_description,
)
from fl_sim.protocol.job import Job
from fl_sim.settings.fields import Settings, validate
from fl_sim.tasks.registry import task_for
from fl_sim.training.inference import exported_network
from fl_sim.utils.code_hashes import may_be_same_code
from fl_sim.utils.errors import InputError, MachineError
from fl_sim.utils.terminal import warn

_CARD_FILE = "model-card.md"
_IMAGES_PER_PASS = 64


class ExportedModel(nn.Module):
    """A trained model that maps preprocessed images to one logit for each of `classes`.

    Attributes:
        classes: The names of the outputs, in the order of the logits.
        network: The PyTorch network.
        run: The id of the run that the model comes from, if it is known.
        round: The round that the model comes from, if it is known.
        warnings: The warnings about the run and about this model.
        positive: The class that `threshold` is for, or several in words, or None.
        positive_classes: The names of the classes that count as disease, if the model has any.
        threshold: The sum of those classes' probabilities from which an image is called positive,
            or None.
    """

    def __init__(self, about: Description, tensors: Tensors, method_root: str = "") -> None:
        super().__init__()
        self.classes: list[str] = list(about.classes)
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
        self.network = exported_network(method, job, about.phase, about.client, tensors)
        self._code_warnings = _code_warnings(about, job.settings)
        self.description = about
        self.eval()

    @property
    def description(self) -> Description:
        """Internal: the contents of model.json. Setting it gives the model scores and an origin."""
        return self._about

    @description.setter
    def description(self, about: Description) -> None:
        point = about.operating_point
        self._about = about
        self.run = about.run
        self.round = about.round
        self.warnings = [*about.warnings, *self._code_warnings]
        self.positive: str | None = point.positive if point else None
        self.positive_classes: list[str] = list(about.positive_classes)
        self.threshold: float | None = point.threshold if point else None

    def forward(self, images: Tensor) -> Tensor:
        """Compute the logits, at the precision that the run used.

        Args:
            images: A batch of the results of `preprocess`, on the model's device.

        Returns:
            Float32 logits shaped (images, classes), or for segmentation (images, classes, height,
            width), where the first class is the background.
        """
        with autocast(images.device, self._settings.precision):
            logits: Tensor = self.network(images)
        return logits[:, : len(self.classes)].float()

    def pool(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Classify one bag, such as a study's images or a volume's slices.

        Args:
            images: The bag's preprocessed images, on the model's device.

        Returns:
            The bag's logits shaped (classes,), and each image's weight in them.
        """
        with autocast(images.device, self._settings.precision):
            outputs = torch.cat([self.network(part) for part in images.split(_IMAGES_PER_PASS)])
        has_scores = self._settings.pooling == "attention"
        return pool(outputs, [len(outputs)], has_scores)[0], image_weights(outputs, has_scores)

    def preprocess(self, image: object) -> Tensor:
        """Decode, resize and normalize one image, as training did.

        Args:
            image: A path, a PIL image, or an array of uint8 pixels.

        Returns:
            A tensor shaped (3, image size, image size), on the CPU.

        Raises:
            InputError: If the image cannot be read.
        """
        name = str(image) if isinstance(image, str | os.PathLike) else "the image"
        scaling = IntensityScaling.of(self._settings)
        try:
            if isinstance(image, str | os.PathLike):
                decoded = read_image(on_disk(Path(image), name), scaling)
            else:
                decoded = from_memory(image, scaling)
        except UnreadableImageError as error:
            raise InputError(f"{name}: {error}.") from error
        pixels = decoded.pixels(*self._about.stored_size, self._about.preprocessing.interpolation)
        return self.normalize(pixels[None])[0]

    def preprocess_volume(self, path: str | os.PathLike[str]) -> Tensor:
        """Read one volume, and cut, resize and normalize its slices, as training did.

        Args:
            path: A NIfTI file, a multi-frame DICOM file, or a folder with one DICOM series.

        Returns:
            A tensor shaped (slices, 3, image size, image size), on the CPU.

        Raises:
            InputError: If the path holds no volume that this model can take, or several.
        """
        inputs = find_inputs([os.fspath(path)], "volume")
        if len(inputs) != 1:
            raise InputError(f"{path} holds {len(inputs)} volumes. Give one.")
        return self.normalize(self.read(inputs[0].file).pixels)

    def read(self, file: ImageFile) -> Example:
        """Internal: decode an example as training did, and warn if it may be misread."""
        scaling, slicing = IntensityScaling.of(self._settings), Slicing.of(self._settings)
        size, interpolation = self._about.stored_size, self._about.preprocessing.interpolation
        try:
            example = read_example(file, scaling, slicing, size, interpolation)
        except UnreadableImageError as error:
            raise InputError(f"{file.name}: {error}.") from error
        warnings = [f"{file.name} {oddity}." for oddity in example.traits.oddities]
        if self._about.volumes and example.traits.form:
            warnings += self._about.volumes.differences(example.traits.form, file.name)
        warn(warnings)
        return example

    def normalize(self, pixels: np.ndarray) -> Tensor:
        """Internal: turn decoded images into the network's inputs, on the CPU."""
        return Preprocessor(self._about.preprocessing, torch.device("cpu"))(pixels)

    def save(self, folder: str | os.PathLike[str], onnx: bool = False) -> None:
        """Write a folder that `fl_sim.load` and `fl-sim predict` read, with a model card.

        Args:
            folder: A folder that is new or empty.
            onnx: Whether to write model.onnx too.

        Raises:
            InputError: If the folder is in use, or ONNX is not installed or cannot hold the model.
            RunError: If the conversion to ONNX fails or gives other logits.
        """
        folder = Path(folder)
        require_unused(folder)
        about, onnx_error = self._about, None
        if onnx:  # first, so that a network that cannot be converted leaves nothing behind
            program, onnx_error = to_onnx(self.network, about)
            with replacing(folder / "model.onnx") as partial:
                partial.write_bytes(program)
        weights = {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}
        save_tensors(folder / WEIGHTS_FILE, weights)
        write_text(folder / _CARD_FILE, model_card(about, task_for(self._settings), onnx_error))
        write_json(folder / DESCRIPTION_FILE, about.stored())


def load(folder: str | os.PathLike[str]) -> ExportedModel:
    """Load an exported model, and log its warnings.

    Args:
        folder: A folder that `fl-sim export` or `fl-sim onboard` wrote.

    Returns:
        The model, on the CPU and in evaluation mode.

    Raises:
        InputError: If the folder holds no exported model, a damaged one, or one of a newer format.
    """
    folder = Path(folder).expanduser()
    about = read_description(folder)
    try:
        model = ExportedModel(about, load_tensors(folder / WEIGHTS_FILE)[0])
    except MachineError as error:
        raise InputError(str(error)) from error
    except InputError as error:
        raise InputError(f"{folder / DESCRIPTION_FILE}: {error}") from error
    for warning in model.warnings:
        logging.getLogger("fl_sim").warning("%s: %s", folder, warning)
    return model


def _code_warnings(about: Description, settings: Settings) -> list[str]:
    """Warn if a user's own method or network was edited after the export."""
    warnings = []
    if not may_be_same_code(about.method_code, methods.code(settings, as_loaded=True)):
        warnings.append(f"the method {settings.method} has changed since the export.")
    model_code = own_network.code_hash(settings.model, settings.model_args, len(about.classes))
    if about.model_code != model_code:
        warnings.append(f"the network {settings.model} has changed since the export.")
    return warnings
