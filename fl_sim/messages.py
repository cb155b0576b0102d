"""Internal: what travels between the server and the clients, and its checks."""

import json
import math
import time
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from pydantic import Field, TypeAdapter

from fl_sim import __version__
from fl_sim.basics import limits
from fl_sim.basics.cores import on_all_cores
from fl_sim.basics.errors import InputError, listing
from fl_sim.basics.tensor_files import Tensors, load_transient, save_transient
from fl_sim.plan import Evaluation, Holding, Job, Record, TensorSpec, Turn

WireKind = Literal["file", "named", "flat"]
_MOST_REPORT_CHARACTERS = 2**26


class Task(Record):
    kind: Literal["describe", "join", "check", "train", "evaluate", "finish"]
    """A real site is asked to describe its data and then to join; a simulated worker, to check."""
    job: Job
    turn: Turn | None = None
    versions: dict[str, int]
    """The clients to serve, each with the round whose private state it starts from; 0 is none."""
    kept: dict[str, list[int]] = Field(default_factory=dict)
    """Other versions that a client must keep, since the run may go back to them."""
    wire: WireKind = "flat"
    folder: str = ""
    """The run folder, in simulation. A real site takes no path from the server."""
    queue: str = ""
    """Names a task that several workers were given. Each client goes to the first to claim it."""


class Survey(Record):
    """A real site's answer to `describe` (the first two fields) or to `join` (the rest)."""

    classes: tuple[str, ...] = Field(default=(), max_length=limits.CLASSES)
    image_size: int = Field(default=4, ge=4)
    holding: Holding | None = None
    images: str = ""
    manifest: str = ""
    weights: str = ""
    code: str = ""


class Report(Record):
    client: str
    error: str = Field(default="", max_length=4000)
    machine_fault: bool = False
    diverged: bool = False
    """Whether the error is one of numbers that are not finite, which a repeat would meet too."""
    loss: float | None = None
    evaluation: Evaluation | None = None
    survey: Survey | None = None
    device: str = ""
    peak_memory: int = 0
    repeatable: bool = True


_REPORTS = TypeAdapter(list[Report])


def make_message(content: RecordDict, node: int, message_type: str, ttl: float) -> Message:
    try:
        return Message(content, node, message_type, ttl=ttl)
    except RuntimeError:  # outside a Flower run, the constructor finds no identity to sign with
        metadata = Metadata(0, "", 0, node, "", "", time.time(), ttl, message_type)
        return Message(content=content, metadata=metadata)  # type: ignore[call-overload, no-any-return]


def task_message(
    task: Task,
    arrays: ArrayRecord | None,
    node: int,
    ttl: float = 0,
    config: Mapping[str, Any] | None = None,
) -> Message:
    """`config` shares the task's record, since Flower's mods refuse a message with two."""
    fields = {**(config or {}), "json": task.model_dump_json(), "release": __version__}
    content = RecordDict({"task": ConfigRecord(fields)})
    if arrays is not None:
        content["arrays"] = arrays
    # A task expires with its round, so a site that comes back does not work through stale ones.
    return make_message(
        content,
        node,
        task.kind if task.kind in ("train", "evaluate") else "query",
        (ttl or task.job.settings.round_timeout) + 1,
    )


def read_task(message: Message) -> Task:
    release = str(message.content["task"]["release"])
    if release.split(".")[:2] != __version__.split(".")[:2]:
        raise InputError(
            f"the server has fl-sim {release}, and this site {__version__}. "
            "Install the same release."
        )
    return Task.model_validate_json(str(message.content["task"]["json"]))


def reply_content(
    task: Task, reports: list[Report], uploads: Mapping[str, ArrayRecord]
) -> RecordDict:
    content = RecordDict({"reports": ConfigRecord({"json": _REPORTS.dump_json(reports).decode()})})
    for client, arrays in uploads.items():
        content[f"arrays.{client}"] = arrays
    if task.wire == "named":  # Flower's adaptive clipping writes in a record that it expects there
        content["metrics"] = MetricRecord()
    return content


def read_reports(reply: Message) -> list[Report]:
    text = reply.content.config_records["reports"]["json"]
    if not isinstance(text, str) or len(text) > _MOST_REPORT_CHARACTERS:
        raise ValueError("its report is not short text")
    return _REPORTS.validate_json(text)


def read_upload(reply: Message, client: str) -> ArrayRecord:
    upload = reply.content.get(f"arrays.{client}")  # `array_records` would copy every client's
    return upload if isinstance(upload, ArrayRecord) else ArrayRecord()


class NotFiniteError(ValueError, FloatingPointError):
    pass


def check_tensors(
    tensors: Tensors, expected: Collection[str], specs: Mapping[str, TensorSpec]
) -> None:
    """Raise a ValueError unless these are exactly the expected tensors, and all finite."""
    check_shapes(tensors, expected, specs)
    check_finite(tensors)


def check_shapes(
    tensors: Tensors, expected: Collection[str], specs: Mapping[str, TensorSpec]
) -> None:
    if odd := sorted(set(tensors) ^ set(expected)):
        raise ValueError(f"it sent the wrong set of tensors ({listing(odd, most=3)})")
    for name, tensor in tensors.items():
        if tensor.shape != specs[name].shape or tensor.dtype != np.float32:
            raise ValueError(
                f"its {name} is {tensor.dtype} {tensor.shape}, not float32 {specs[name].shape}"
            )


def check_finite(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise NotFiniteError(f"its {name} holds NaN or infinity; a lower `lr` may help")


class Wire:
    """How tensors ride in a message. This base carries them as they are, one array to a name."""

    kind: WireKind = "named"

    def pack(self, tensors: Tensors) -> ArrayRecord:
        return ArrayRecord({name: Array(np.asarray(tensor)) for name, tensor in tensors.items()})

    def unpack(self, arrays: ArrayRecord) -> Tensors:
        return {name: _numbers(array) for name, array in arrays.items()}

    def keep_only(self, arrays: ArrayRecord) -> None:
        """Free what earlier messages held."""


@dataclass(frozen=True)
class FileWire(Wire):
    """In simulation: the name of a file that the receiver memory-maps."""

    folder: Path
    kind: WireKind = "file"

    def pack(self, tensors: Tensors) -> ArrayRecord:
        name = f"{uuid.uuid4().hex}.safetensors"
        save_transient(self.folder / name, tensors)
        return ArrayRecord({"file": _text_array(name)})

    def unpack(self, arrays: ArrayRecord) -> Tensors:
        return load_transient(self.path(arrays))

    def path(self, arrays: ArrayRecord) -> Path:
        return self.folder / _numbers(arrays["file"]).tobytes().decode()

    def keep_only(self, arrays: ArrayRecord) -> None:
        spent = set(self.folder.iterdir()) - {self.path(arrays)}
        on_all_cores(lambda path: path.unlink(missing_ok=True), spent)


class FlatWire(Wire):
    """Over a network, where Flower sends each array on its own: one array, and its manifest."""

    kind: WireKind = "flat"

    def pack(self, tensors: Tensors) -> ArrayRecord:
        manifest = {name: tensor.shape for name, tensor in tensors.items()}
        flat = np.concatenate(
            [np.empty(0, np.float32), *(tensor.ravel() for tensor in tensors.values())]
        )
        return ArrayRecord({"manifest": _text_array(json.dumps(manifest)), "float32": Array(flat)})

    def unpack(self, arrays: ArrayRecord) -> Tensors:
        if set(arrays) != {"manifest", "float32"}:
            raise ValueError("it sent no manifest of its tensors")
        shapes = TypeAdapter(dict[str, tuple[int, ...]]).validate_json(
            _numbers(arrays["manifest"]).tobytes()
        )
        flat, sizes = _numbers(arrays["float32"]), [math.prod(shape) for shape in shapes.values()]
        if flat.shape != (sum(sizes),):
            raise ValueError(
                f"its manifest lists {sum(sizes):,} numbers, and it sent {flat.size:,}"
            )
        pieces = np.split(flat, np.cumsum(sizes, dtype=np.int64))
        return {
            name: piece.reshape(shape)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=False)
        }


def _text_array(text: str) -> Array:
    return Array(np.frombuffer(text.encode(), np.uint8))


def _numbers(array: Array) -> np.ndarray:
    try:
        return array.numpy()
    except (EOFError, TypeError, MemoryError) as error:
        raise ValueError(f"it sent an unreadable array ({error})") from error
