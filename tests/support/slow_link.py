"""A TCP relay on loopback that limits a link's rate, and delays it."""

import asyncio
import threading
import time
from contextlib import contextmanager, suppress

_READ_BYTES = 2048


class Direction:
    """One direction of the link, which all the connections share in turn."""

    def __init__(self, mbits, delay):
        self.bytes_per_second, self.delay = 1e6 * mbits / 8, delay
        self.free_at, self.bytes = 0.0, 0

    async def carry(self, reader, writer):
        in_flight = asyncio.Queue()
        delivering = asyncio.create_task(self._deliver(in_flight, writer))
        with suppress(OSError):
            while data := await reader.read(_READ_BYTES):
                self.bytes += len(data)
                start = max(self.free_at, time.monotonic() - 0.01)  # sleeping overshoots a little
                sent_at = self.free_at = start + len(data) / self.bytes_per_second
                await asyncio.sleep(sent_at - time.monotonic())
                in_flight.put_nowait((sent_at + self.delay, data))
        in_flight.put_nowait((0, b""))
        await delivering

    async def _deliver(self, in_flight, writer):
        while True:
            arrives_at, data = await in_flight.get()
            await asyncio.sleep(arrives_at - time.monotonic())
            if not data or writer.is_closing():
                return writer.close()
            writer.write(data)


@contextmanager
def slow_link(port, target_port, mbits, delay):
    """Relay a port to another. It yields the upward direction, which counts its bytes."""
    up, down = Direction(mbits, delay), Direction(mbits, delay)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target_port)
        with suppress(asyncio.CancelledError):  # the test is over
            await asyncio.gather(up.carry(reader, far_writer), down.carry(far_reader, writer))

    listening, stopping = threading.Event(), threading.Event()

    async def serve():
        server = await asyncio.start_server(relay, "127.0.0.1", port)
        listening.set()
        await asyncio.to_thread(stopping.wait)
        server.close()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    assert listening.wait(10)
    try:
        yield up
    finally:
        stopping.set()
        thread.join()
