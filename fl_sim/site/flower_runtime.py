"""A client for a SuperNode in process isolation mode.

Flower documents that mode, but none of the names that are imported here.
"""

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


def tune_pulls() -> None:
    """Change how a Grid waits for a reply's missing parts, for which Flower has no option.

    It asks again sooner than after Flower's second, and leaves giving up to `round-timeout`.
    """
    (pull_objects.__kwdefaults__ or {}).update(
        initial_backoff=_BACKOFF_SECONDS, backoff_cap=2, max_tries_per_object=None, max_time=None
    )


@dataclass(frozen=True)
class Claim:
    """A message that a worker has taken on. If the worker dies, its successor answers with this."""

    token: str
    envelope: str

    @property
    def message(self) -> Message:
        """The message's metadata, without its content."""
        return message_from_proto(message_pb2.Message.FromString(base64.b64decode(self.envelope)))


class _TokenInterceptor:
    """An interceptor whose token can change, so that one connection serves many tasks."""

    value = ""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        return RuntimeTokenHttpInterceptor(self.value).intercept(context, call_next)


class SuperNodeRuntime:
    """Takes messages from the local SuperNode and returns replies. It raises httpx's errors."""

    def __init__(self, port: int, authority: bytes, secret: bytes) -> None:
        signing = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        address = f"127.0.0.1:{port}"
        self._token = _TokenInterceptor()
        self._queue = RuntimeHttpClient.from_server_address(address, False, authority, [signing])
        self._task = RuntimeHttpClient.from_server_address(address, False, authority, [self._token])

    def claim(self) -> Claim | None:
        """Take the next waiting message, if there is one."""
        request = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        token = self._queue.AcquireTask(request).token
        if not token:
            return None
        self._token.value = token
        # This starts the task. Its answer holds the server's app, which is dropped unopened.
        self._task.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        deadline = time.monotonic() + _ARRIVAL_SECONDS  # a task is listed before its message is
        while time.monotonic() < deadline:
            pulled = self._task.PullMessages(runtime_pb2.PullAppMessagesRequest())
            if pulled.messages_list:
                self._tree = pulled.message_object_trees[0]
                envelope = message_to_proto(message_from_proto(pulled.messages_list[0]))
                return Claim(token, base64.b64encode(envelope.SerializeToString()).decode())
            time.sleep(_BACKOFF_SECONDS)
        return None

    def read(self, claim: Claim) -> Message:
        """Return the message that was last claimed, with its content."""
        message = claim.message
        node_and_run = node_pb2.Node(node_id=message.metadata.dst_node_id), message.metadata.run_id
        message.content = pull_and_inflate_object_from_tree(
            self._tree,
            calls.make_pull_object_fn_protobuf(self._task.PullObject, *node_and_run),
            calls.make_confirm_message_received_fn_protobuf(
                self._task.ConfirmMessageReceived, *node_and_run
            ),
            return_type=Message,
            max_tries_per_object=None,
            initial_backoff=_BACKOFF_SECONDS,
            backoff_cap=0.25,
        ).content
        return message

    def reply(self, claim: Claim, reply: Message) -> None:
        self._token.value = claim.token
        context = Context(reply.metadata.run_id, reply.metadata.src_node_id, {}, RecordDict(), {})
        push_message(self._task, reply, context)
        self._task.PushTaskOutput(runtime_pb2.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Send heartbeats, without which the SuperNode abandons a task after a minute."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT_SECONDS):
                with suppress(httpx.HTTPError):
                    self._task.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def close(self) -> None:
        self._queue.close()
        self._task.close()
