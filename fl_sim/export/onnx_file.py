"""A network as ONNX, checked against PyTorch in ONNX Runtime."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from copy import deepcopy

import numpy as np
import torch
from torch import nn

from fl_sim.export.description import LATER_KEYS, Description
from fl_sim.utils.errors import InputError, RunError
from fl_sim.utils.imports import require_extra

_TOLERANCE = 1e-3  # of the largest logit. Rounding is a hundredth of that.


def require_onnx() -> None:
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")


def to_onnx(network: nn.Module, about: Description) -> tuple[bytes, float]:
    """The file, and the largest gap between its logits and the network's at fp32."""
    require_onnx()
    arguments = about.settings.get("method_args")
    if isinstance(arguments, dict) and arguments.get("mixing") == "random":
        raise InputError("mixing=random draws its weights anew, so no ONNX file can equal it.")
    network, side = deepcopy(network).cpu().eval(), about.preprocessing.side
    images = torch.randn(5, 3, side, side, generator=torch.Generator().manual_seed(0))
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                network,
                (images[:2],),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        assert program is not None
        program.model.metadata_props.update(_metadata(about))
        file = program.model_proto.SerializeToString()
        gap, largest = _compare(file, network, images[2:])
    except Exception as error:  # the exporter and the runtime raise many kinds
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise RunError(f"this network cannot be written as ONNX: {cause}") from error
    if not gap <= _TOLERANCE * max(1, largest):
        raise RunError(f"as ONNX, this network's logits are off by {gap:.3g}, so none was written.")
    return file, gap


def _metadata(about: Description) -> dict[str, str]:
    """So that the file can travel alone."""
    stored = about.settings | about.model_dump(mode="json")
    keys = ("classes", "stored_size", "preprocessing", "operating_point", "run", "warnings")
    return {key: json.dumps(stored[key]) for key in (*keys, *sorted(LATER_KEYS & stored.keys()))}


def _compare(file: bytes, network: nn.Module, images: torch.Tensor) -> tuple[float, float]:
    """In batches of other sizes than the one that was traced."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    batches = [images, images[:1]]
    given = np.concatenate([session.run(None, {"images": one.numpy()})[0] for one in batches])
    with torch.no_grad():
        wanted = torch.cat([network(one) for one in batches]).numpy()
    return float(np.abs(given - wanted).max()), float(np.abs(wanted).max())


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks of its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
