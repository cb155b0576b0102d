"""What travels between the server and the clients."""

import re
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from pydantic import Field, TypeAdapter

from fl_sim import __version__
from fl_sim.protocol.plan import Evaluation, Job, Offer, RoundInfo, SplitSizes
from fl_sim.protocol.privacy import Limit, NoisedSizes
from fl_sim.protocol.record import Record, stored_as
from fl_sim.protocol.wires import WireKind
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError

_MOST_REPORT_CHARACTERS = 2**26
_NEXT = "json of the next task"


class Instruction(Record):
    kind: Literal[
        "describe", "join", "offer", "reserve", "check", "train", "evaluate", "finish", "cancel"
    ]
    """A real site is asked to describe its data, to join, and under masks to offer a key.

    One with a privacy limit reserves the run's cost, which `cancel` gives back. A simulated worker
    is asked to check its folders instead.
    """
    job: Job
    round_info: RoundInfo | None = stored_as("turn", default=None)
    versions: dict[str, int]
    """The clients to serve, each with the round whose private state it starts from; 0 is none."""
    kept: dict[str, list[int]] = Field(default_factory=dict)
    """Other versions that a client must keep, since the run may go back to them."""
    wire: WireKind = "flat"
    folder: str = ""
    """The run folder, in simulation. A real site takes no path from the server."""
    queue: str = ""
    """Names a task that several workers were given. Each client goes to the first to claim it."""
    offers: dict[str, Offer] = Field(default_factory=dict)
    launch: str = ""
    """Names the operator's command, so that a real site can ask whether that is still running."""
    warnings: tuple[Annotated[str, Field(max_length=4000)], ...] = Field(default=(), max_length=100)
    """With `finish`, the run's warnings, for the card of a model that a site exports."""


class SiteInfo(Record):
    """A real site's answer to `describe` (the first two fields) or to `join` (all but the size)."""

    classes: tuple[str, ...] = Field(default=(), max_length=limits.CLASSES)
    image_size: int = Field(default=4, ge=4)
    split_sizes: SplitSizes | None = stored_as("holding", default=None)
    images: str = ""
    layout: str = ""
    weights: str = ""
    code: str = ""
    grey_span: int = 256
    leaked: int = Field(default=0, ge=0)
    """The number of its test images that have a copy among its other images."""
    limit: Limit | None = None
    sizes: NoisedSizes | None = None
    """What a site with a limit sends in the place of `holding`."""
    offer: Offer | None = None
    """The whole answer to `offer`."""


class ClientResult(Record):
    client: str
    error: str = Field(default="", max_length=4000)
    machine_fault: bool = False
    diverged: bool = False
    """Whether the error is one of numbers that are not finite, which a repeat would meet too."""
    undecided: bool = False
    """Whether the error is only that a person has yet to approve the run."""
    loss: float | None = None
    evaluation: Evaluation | None = None
    site_info: SiteInfo | None = stored_as("survey", default=None)
    device: str = ""
    place: str = ""
    """A worker's device and machine, in words."""
    peak_memory: int = 0
    repeatable: bool = True


_REPORTS = TypeAdapter(list[ClientResult])


def make_message(content: RecordDict, node: int, message_type: str, ttl: float) -> Message:
    try:
        return Message(content, node, message_type, ttl=ttl)
    except RuntimeError:  # outside a Flower run, the constructor finds no identity to sign with
        return detached_message(content, node, message_type, ttl)


def detached_message(
    content: RecordDict, node: int, message_type: str, ttl: float, identifier: str = ""
) -> Message:
    """Through a form of the constructor that Flower does not document."""
    metadata = Metadata(0, identifier, 0, node, "", "", time.time(), ttl, message_type)
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload, no-any-return]


def instruction_message(
    instruction: Instruction,
    arrays: ArrayRecord | None,
    node: int,
    ttl: float = 0,
    config: Mapping[str, Any] | None = None,
) -> Message:
    """`config` shares the task's record, since Flower's mods refuse a message with two."""
    fields = {**(config or {}), "json": instruction.model_dump_json(), "release": __version__}
    content = RecordDict({"task": ConfigRecord(fields)})
    if arrays is not None:
        content["arrays"] = arrays
    # A task expires with its round, so a site that comes back does not work through stale ones.
    return make_message(
        content,
        node,
        instruction.kind if instruction.kind in ("train", "evaluate") else "query",
        (ttl or instruction.job.settings.round_timeout) + 1,
    )


def add_instruction(message: Message, other: Message) -> None:
    """Have a message carry another's task too, which is done next, from the same tensors."""
    message.content.config_records["task"][_NEXT] = str(other.content["task"]["json"])


def is_compatible(release: str) -> bool:
    return release.split(".")[:2] == __version__.split(".")[:2]


def require_release(release: str) -> None:
    if not is_compatible(release):
        raise InputError(
            f"the server has fl-sim {release}, and this site {__version__}. "
            "Install the same release."
        )


def read_instructions(message: Message) -> list[Instruction]:
    fields = message.content.config_records.get("task", ConfigRecord())
    if "release" not in fields or "json" not in fields:
        raise InputError("this site runs only fl-sim's tasks, and the message is another app's.")
    require_release(str(fields["release"]))
    return [
        Instruction.model_validate_json(str(fields[key]))
        for key in ("json", _NEXT)
        if key in fields
    ]


def greeting(node: int, ttl: float, warm: bool = False) -> Message:
    """Asks a node which site it is, and with `warm` to load its libraries meanwhile."""
    return make_message(RecordDict({"greeting": ConfigRecord({"warm": warm})}), node, "query", ttl)


def is_greeting(message: Message) -> bool:
    return "greeting" in message.content


def introduction(name: str, error: str = "") -> RecordDict:
    """A simulation's worker has no name."""
    return RecordDict({"greeting": ConfigRecord({"name": name, "error": error})})


def read_introduction(reply: Message) -> str:
    """Raises a ValueError if the node could not say."""
    if reply.has_error():
        raise ValueError(reason_of(reply))
    fields = reply.content.config_records.get("greeting", {"error": "its answer is unreadable"})
    if fields.get("error"):
        raise ValueError(str(fields["error"]))
    return str(fields.get("name", ""))[:64]


def reply_content(
    instruction: Instruction, reports: list[ClientResult], uploads: Mapping[str, ArrayRecord]
) -> RecordDict:
    content = RecordDict({"reports": ConfigRecord({"json": _REPORTS.dump_json(reports).decode()})})
    for client, arrays in uploads.items():
        content[f"arrays.{client}"] = arrays
    if (
        instruction.wire == "named"
    ):  # Flower's adaptive clipping writes in a record that it expects there
        content["metrics"] = MetricRecord()
    return content


def joined_replies(first: RecordDict, then: RecordDict | None = None) -> RecordDict:
    """Only the later task of two may upload."""
    if then is None:
        return first
    then["reports"] = ConfigRecord({"json": _text(first), _NEXT: _text(then)})
    return then


def _text(content: RecordDict) -> str:
    return str(content["reports"]["json"])


def reason_of(reply: Message) -> str:
    """Of one that has an error, without the class that Flower wraps around an exception's text."""
    reason = str(reply.error.reason)[:1000]
    return re.sub(r"^<class 'fl_sim[\w.]+'>:<'(.*)'>$", r"\1", reason, flags=re.DOTALL)


def read_results(reply: Message, of_next_instruction: bool = False) -> list[ClientResult]:
    text = reply.content.config_records["reports"][_NEXT if of_next_instruction else "json"]
    if not isinstance(text, str) or len(text) > _MOST_REPORT_CHARACTERS:
        raise ValueError("its report is not short text")
    return _REPORTS.validate_json(text)


def read_upload(reply: Message, client: str) -> ArrayRecord:
    upload = reply.content.get(f"arrays.{client}")  # `array_records` would copy every client's
    return upload if isinstance(upload, ArrayRecord) else ArrayRecord()
