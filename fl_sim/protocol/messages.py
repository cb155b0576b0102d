"""The server's instructions and the clients' results, and how Flower's messages carry them."""

import re
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from pydantic import Field, TypeAdapter

from fl_sim import __version__
from fl_sim.protocol.evaluation import Evaluation, Logged
from fl_sim.protocol.job import ExampleKind, Job
from fl_sim.protocol.plan import RoundInfo, SplitSizes
from fl_sim.protocol.privacy import Limit, NoisedSizes, NoisedTables, Offer
from fl_sim.protocol.queries import Cohort, LeftOut, Query
from fl_sim.protocol.record import Record, stored_as
from fl_sim.protocol.volumes import VolumeForm
from fl_sim.protocol.wires import WireKind
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError

_MAX_RESULT_CHARACTERS = 2**26

# The keys of a message's records. Every release with the same minor version must agree on them.
_INSTRUCTION_KEY = "task"
_RESULTS_KEY = "reports"
_NEXT_KEY = "json of the next task"


class Instruction(Record):
    """What the server asks of one node."""

    kind: Literal[
        "describe",
        "join",
        "offer",
        "reserve",
        "check",
        "train",
        "evaluate",
        "finish",
        "cancel",
        "score",
        "statistics",
        "model",
    ]
    """What the node is to do.

    Before round one, a real site is asked to describe its data, to join, and under secure
    aggregation to offer a key. A site with a privacy limit reserves the run's cost, which `cancel`
    gives back. A simulated worker is asked to check its folders instead. The last three belong to
    no run: protocol/queries.py has them.
    """
    job: Job
    round_info: RoundInfo | None = stored_as("turn", default=None)
    versions: dict[str, int]
    """The clients to serve, each with the round whose private state it starts from; 0 is none."""
    kept: dict[str, list[int]] = Field(default_factory=dict)
    """Other versions that a client must keep, since the run may go back to them."""
    work: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=dict)
    """The share of its usual steps that a client takes, where that is not all of them."""
    wire: WireKind = "flat"
    folder: str = ""
    """The run folder, in simulation. A real site takes no path from the server."""
    queue: str = ""
    """An id shared by the workers that got the same clients. The first to claim one serves it."""
    offers: dict[str, Offer] = Field(default_factory=dict)
    launch: str = ""
    """The id of the operator's command, so that a real site can ask whether it is still running."""
    warnings: tuple[Annotated[str, Field(max_length=4000)], ...] = Field(default=(), max_length=100)
    """The run's warnings, sent with `finish` for the card of a model that a site exports."""
    query: Query = Query()


class SiteInfo(Record):
    """A real site's answer to a query, before round one or outside any run.

    `describe` fills in the first four fields, and `join` the classes and the rest before `offer`.
    """

    classes: tuple[str, ...] = Field(default=(), max_length=limits.CLASSES)
    image_size: int = Field(default=4, ge=4)
    examples: ExampleKind = "image"
    volumes: VolumeForm | None = None
    split_sizes: SplitSizes | None = stored_as("holding", default=None)
    images: str = ""
    layout: str = ""
    weights: str = ""
    code: str = ""
    """These four are hashes of the site's images, tensor layout, initial weights and method."""
    grey_span: int = 256
    leaked: int = Field(default=0, ge=0)
    """The number of its test images that have a copy among its other images."""
    limit: Limit | None = None
    sizes: NoisedSizes | None = None
    """What a site with a limit sends in place of `split_sizes`."""
    allows: tuple[str, ...] = Field(default=(), max_length=8)
    """Those of `evaluate` and `share_model` that its policy allows."""
    lacks_earlier_run: bool = False
    """Whether it took part in a run that the model comes from, and no longer has its state."""
    offer: Offer | None = None
    """The whole answer to `offer`."""
    evaluations: tuple[Evaluation, ...] = Field(default=(), max_length=2)
    left_out: LeftOut | None = None
    """These two answer `score`, with an evaluation for each model."""
    cohort: Cohort | None = None
    noised_cohort: NoisedTables | None = None


class ClientResult(Record):
    """One client's answer to an instruction, apart from its tensors."""

    client: str
    error: str = Field(default="", max_length=4000)
    machine_fault: bool = False
    """Whether the error lies with the machine, and so would strike any client on it."""
    diverged: bool = False
    """Whether the error is a divergence, which would happen again if the round were repeated."""
    undecided: bool = False
    """Whether the error is only that a person has yet to approve the run."""
    loss: float | None = None
    logged: Logged = Field(default_factory=dict)
    evaluation: Evaluation | None = None
    site_info: SiteInfo | None = stored_as("survey", default=None)
    device: str = ""
    place: str = ""
    """A worker's device and machine, in words."""
    peak_memory: int = 0
    repeatable: bool = True


_RESULT_LIST = TypeAdapter(list[ClientResult])


def make_message(content: RecordDict, node: int, message_type: str, ttl: float) -> Message:
    try:
        return Message(content, node, message_type, ttl=ttl)
    except RuntimeError:  # outside a Flower run, the constructor finds no identity to sign with
        return detached_message(content, node, message_type, ttl)


def detached_message(
    content: RecordDict, node: int, message_type: str, ttl: float, identifier: str = ""
) -> Message:
    """Build a message outside a Flower run, by a form of the constructor that is undocumented."""
    metadata = Metadata(0, identifier, 0, node, "", "", time.time(), ttl, message_type)
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload, no-any-return]


def instruction_message(
    instruction: Instruction,
    arrays: ArrayRecord | None,
    node: int,
    ttl: float = 0,
    config: Mapping[str, Any] | None = None,
) -> Message:
    """Wrap an instruction, and any tensors, in a message to one node.

    `config` shares the instruction's record, since Flower's mods refuse a message with two.
    """
    fields = {**(config or {}), "json": instruction.model_dump_json(), "release": __version__}
    content = RecordDict({_INSTRUCTION_KEY: ConfigRecord(fields)})
    if arrays is not None:
        content["arrays"] = arrays
    message_type = instruction.kind if instruction.kind in ("train", "evaluate") else "query"
    # It expires with its round, so a site that comes back does not work through stale ones.
    lifetime = (ttl or instruction.job.settings.round_timeout) + 1
    return make_message(content, node, message_type, lifetime)


def add_instruction(message: Message, other: Message) -> None:
    """Add another message's instruction, which the node carries out next, on the same tensors."""
    text = str(other.content[_INSTRUCTION_KEY]["json"])
    message.content.config_records[_INSTRUCTION_KEY][_NEXT_KEY] = text


def is_compatible(release: str) -> bool:
    return release.split(".")[:2] == __version__.split(".")[:2]


def require_release(release: str) -> None:
    if not is_compatible(release):
        raise InputError(
            f"the server has fl-sim {release}, and this site {__version__}. "
            "Install the same release."
        )


def read_instructions(message: Message) -> list[Instruction]:
    fields = message.content.config_records.get(_INSTRUCTION_KEY, ConfigRecord())
    if "release" not in fields or "json" not in fields:
        raise InputError("this site runs only fl-sim's tasks, and the message is another app's.")
    require_release(str(fields["release"]))
    return [
        Instruction.model_validate_json(str(fields[key]))
        for key in ("json", _NEXT_KEY)
        if key in fields
    ]


def greeting(node: int, ttl: float, warm: bool = False) -> Message:
    """Build a message that asks a node which site it is. With `warm`, it loads its libraries."""
    return make_message(RecordDict({"greeting": ConfigRecord({"warm": warm})}), node, "query", ttl)


def is_greeting(message: Message) -> bool:
    return "greeting" in message.content


def introduction(name: str, error: str = "") -> RecordDict:
    """Build the reply to a greeting. A simulation's worker gives an empty name."""
    return RecordDict({"greeting": ConfigRecord({"name": name, "error": error})})


def read_introduction(reply: Message) -> str:
    """Return the name that a node gave, or raise a ValueError if it could not give one."""
    if reply.has_error():
        raise ValueError(reason_of(reply))
    fields = reply.content.config_records.get("greeting", {"error": "its answer is unreadable"})
    if fields.get("error"):
        raise ValueError(str(fields["error"]))
    return str(fields.get("name", ""))[:64]


def reply_content(
    instruction: Instruction, results: list[ClientResult], uploads: Mapping[str, ArrayRecord]
) -> RecordDict:
    text = _RESULT_LIST.dump_json(results).decode()
    content = RecordDict({_RESULTS_KEY: ConfigRecord({"json": text})})
    for client, arrays in uploads.items():
        content[f"arrays.{client}"] = arrays
    if instruction.wire == "named":
        content["metrics"] = MetricRecord()  # Flower's adaptive clipping expects one to write in
    return content


def joined_replies(first: RecordDict, second: RecordDict | None = None) -> RecordDict:
    """Merge the replies to one message's two instructions. Only the second may have uploads."""
    if second is None:
        return first
    second[_RESULTS_KEY] = ConfigRecord(
        {"json": _results_text(first), _NEXT_KEY: _results_text(second)}
    )
    return second


def _results_text(content: RecordDict) -> str:
    return str(content[_RESULTS_KEY]["json"])


def reason_of(reply: Message) -> str:
    """Return a failed reply's error, without the class name that Flower wraps around its text."""
    reason = str(reply.error.reason)[:1000]
    return re.sub(r"^<class 'fl_sim[\w.]+'>:<'(.*)'>$", r"\1", reason, flags=re.DOTALL)


def read_results(reply: Message, of_next_instruction: bool = False) -> list[ClientResult]:
    key = _NEXT_KEY if of_next_instruction else "json"
    text = reply.content.config_records[_RESULTS_KEY][key]
    if not isinstance(text, str) or len(text) > _MAX_RESULT_CHARACTERS:
        raise ValueError("its result is too long, or is not text")
    return _RESULT_LIST.validate_json(text)


def read_upload(reply: Message, client: str) -> ArrayRecord:
    upload = reply.content.get(f"arrays.{client}")  # `array_records` would copy every client's
    return upload if isinstance(upload, ArrayRecord) else ArrayRecord()
