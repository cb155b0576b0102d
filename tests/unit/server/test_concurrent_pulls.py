"""One slow upload neither delays the other sites' replies nor outlasts the time-out."""

import threading
from types import SimpleNamespace

import pytest

from fl_sim.server.transports import SiteTransport


class BlockingGrid:
    """As Flower's, its pull returns only once every reply that has begun to arrive is whole."""

    def __init__(self):
        self.slow_upload_ends = threading.Event()

    def push_messages(self, messages):
        return messages

    def pull_messages(self, message_ids):
        if "broken" in message_ids:
            raise ConnectionError("the SuperLink has gone")
        if "slow" in message_ids:
            self.slow_upload_ends.wait(20)
        return [reply_to(message_id) for message_id in message_ids]


def reply_to(message_id):
    metadata = SimpleNamespace(reply_to_message_id=message_id)
    return SimpleNamespace(metadata=metadata, has_error=lambda: False)


def answered(transport, message_ids, timeout):
    replies = transport.deliver(message_ids, timeout)
    return sorted(reply.metadata.reply_to_message_id for reply in replies)


def test_only_the_slow_reply_is_missing_and_it_is_not_taken_for_a_later_one():
    grid = BlockingGrid()
    transport = SiteTransport(grid, {})
    assert answered(transport, ["a", "slow", "b"], timeout=1) == ["a", "b"]
    grid.slow_upload_ends.set()
    assert answered(transport, ["c"], timeout=20) == ["c"]


def test_a_slow_reply_that_is_in_time_counts():
    grid = BlockingGrid()
    threading.Timer(0.3, grid.slow_upload_ends.set).start()
    assert answered(SiteTransport(grid, {}), ["a", "slow"], timeout=20) == ["a", "slow"]


def test_a_failed_pull_raises_in_the_caller():
    with pytest.raises(ConnectionError):
        answered(SiteTransport(BlockingGrid(), {}), ["a", "broken"], timeout=20)
