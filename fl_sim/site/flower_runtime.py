"""A SuperNode's side of process isolation. Flower documents the mode, but none of these names."""

import base64
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SubStatus
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import message_pb2, node_pb2, runtime_pb2
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_utils import (
    pull_and_inflate_object_from_tree,
    pull_objects,
)
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import push_message

_BACKOFF_SECONDS = 0.02
_HEARTBEAT_SECONDS = 10
_ARRIVAL_SECONDS = 5


def hasten_pulls() -> None:
    """A grid that finds a reply's parts still arriving waits a second, and takes no option."""
    (pull_objects.__kwdefaults__ or {}).update(initial_backoff=_BACKOFF_SECONDS, backoff_cap=2)


@dataclass(frozen=True)
class Claim:
    """One message that a process has taken on. With this, another can answer it."""

    token: str
    envelope: str

    @property
    def message(self) -> Message:
        """Without its content."""
        return message_from_proto(message_pb2.Message.FromString(base64.b64decode(self.envelope)))


class _Token:
    """So that one connection serves one task after another."""

    value = ""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        return RuntimeTokenHttpInterceptor(self.value).intercept(context, call_next)


class SuperNodeRuntime:
    """Its methods raise httpx's errors."""

    def __init__(self, port: int, authority: bytes, secret: bytes) -> None:
        signing = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._token, address = _Token(), f"127.0.0.1:{port}"
        self._queue = RuntimeHttpClient.from_server_address(address, False, authority, [signing])
        self._instruction = RuntimeHttpClient.from_server_address(
            address, False, authority, [self._token]
        )

    def claim(self) -> Claim | None:
        request = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        if not (token := self._queue.AcquireTask(request).token):
            return None
        self._token.value = token
        # This starts the task. Its answer holds the server's app, which is dropped unopened.
        self._instruction.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        deadline = time.monotonic() + _ARRIVAL_SECONDS  # a task is listed before its message is
        while time.monotonic() < deadline:
            pulled = self._instruction.PullMessages(runtime_pb2.PullAppMessagesRequest())
            if pulled.messages_list:
                self._tree = pulled.message_object_trees[0]
                envelope = message_to_proto(message_from_proto(pulled.messages_list[0]))
                return Claim(token, base64.b64encode(envelope.SerializeToString()).decode())
            time.sleep(_BACKOFF_SECONDS)
        return None

    def read(self, claim: Claim) -> Message:
        """The message that was last claimed."""
        message = claim.message
        place = node_pb2.Node(node_id=message.metadata.dst_node_id), message.metadata.run_id
        message.content = pull_and_inflate_object_from_tree(
            self._tree,
            calls.make_pull_object_fn_protobuf(self._instruction.PullObject, *place),
            calls.make_confirm_message_received_fn_protobuf(
                self._instruction.ConfirmMessageReceived, *place
            ),
            return_type=Message,
            max_tries_per_object=None,
            initial_backoff=_BACKOFF_SECONDS,
            backoff_cap=0.25,
        ).content
        return message

    def reply(self, claim: Claim, reply: Message) -> None:
        self._token.value, about = claim.token, reply.metadata
        push_message(
            self._instruction, reply, Context(about.run_id, about.src_node_id, {}, RecordDict(), {})
        )
        self._instruction.PushTaskOutput(
            runtime_pb2.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED)
        )

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Or the SuperNode gives a task up after a minute."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT_SECONDS):
                with suppress(httpx.HTTPError):
                    self._instruction.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def close(self) -> None:
        self._queue.close()
        self._instruction.close()
