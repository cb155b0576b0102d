"""Converting a network to ONNX, and checking the result against PyTorch in ONNX Runtime."""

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

from fl_sim import compat
from fl_sim.models.export_format import Description
from fl_sim.utils.errors import InputError, RunError
from fl_sim.utils.imports import require_extra

_MAX_FILE_BYTES = 2**31  # the limit of Protocol Buffers
_TOLERANCE = 1e-3  # of the largest logit. Rounding is a hundredth of that.


def require_onnx() -> None:
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")


def to_onnx(network: nn.Module, about: Description) -> tuple[bytes, float]:
    """Return the ONNX file, and the largest gap between its logits and the network's at fp32."""
    require_onnx()
    arguments = about.settings.get("method_args")
    if isinstance(arguments, dict) and arguments.get("mixing") == "random":
        raise InputError("mixing=random draws its weights anew, so no ONNX file can equal it.")
    size = sum(tensor.nbytes for tensor in network.state_dict().values())
    if size >= _MAX_FILE_BYTES:
        raise InputError(
            f"an ONNX file holds at most 2 GB, and this model's weights take {size / 1e9:.1f} GB. "
            "Export it without ONNX, and load it with `fl_sim.load`."
        )
    network = deepcopy(network).cpu().eval()
    image_size = about.preprocessing.side
    images = torch.randn(5, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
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
    """Return what a user needs in order to use the ONNX file without model.json."""
    stored = about.settings | about.model_dump(mode="json")
    keys = ["classes", "stored_size", "preprocessing", "operating_point", "run", "warnings"]
    if about.positive:
        keys.append("positive")
    settings = sorted(compat.NEWER_EXPORT_SETTINGS & stored.keys())
    return {key: json.dumps(stored[key]) for key in (*keys, *settings)}


def _compare(file: bytes, network: nn.Module, images: torch.Tensor) -> tuple[float, float]:
    """Return the largest gap and the largest logit, at batch sizes other than the traced one."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    batches = [images, images[:1]]
    actual = np.concatenate([session.run(None, {"images": batch.numpy()})[0] for batch in batches])
    with torch.no_grad():
        expected = torch.cat([network(batch) for batch in batches]).numpy()
    return float(np.abs(actual - expected).max()), float(np.abs(expected).max())


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, whose messages are about its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
