"""Everything between this node and one admitted peer.

A link is two connections. Chunks travel on the bulk one and all else on the control one, because
nothing can overtake bytes that a connection has already queued or lost. If either ends, the link ends.
"""

import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from p2pd.core.canonical import MAX_RECORD_BYTES
from p2pd.core.errors import P2pdError, Refusal
from p2pd.core.wakeup import Wakeup
from p2pd.net import frames
from p2pd.net.errors import LinkError, too_many_streams
from p2pd.net.frames import Hello, Note, NoteBody, OperatorNotice, Ping, Pong, Problem
from p2pd.net.transport.connection import LINGER_S, Connection, Stream
from p2pd.net.transport.pacing import Pacer, TokenBucket
from p2pd.net.transport.pipe import BandwidthCaps

PING_INTERVAL_S = 5.0
SILENCE_S = 30.0
BULK_IDLE_S = 60.0  # the NATs of clouds forget a connection within minutes
BULK_TIMEOUT_S = 60.0
CONTROL_WINDOW_BYTES = 2 << 20
BULK_WINDOW_BYTES = 16 << 20
MAX_MESSAGE_BYTES = MAX_RECORD_BYTES
MAX_QUEUED_FRAMES = 4096
MAX_QUEUED_BYTES = 2 * MAX_MESSAGE_BYTES
MESSAGES_PER_S = 500
MESSAGE_BURST = 5000
NOTES_PER_S = 10_000

_BATCH_BYTES = 64 << 10
_LAST_PING_S = 1.0  # it may be this node that stood still, with the peer's words waiting unread
_MANY_STREAMS = (frames.HOP, frames.STOP)  # one for each circuit

Handler = Callable[[Stream], Awaitable[None]]


class Outbox:
    """Owns the frames waiting for one stream, bounded in number and size."""

    def __init__(self, max_frames: int) -> None:
        self._max_frames = max_frames
        self._waiting: deque[bytes] = deque()
        self._size_bytes = 0
        self._wakeup = Wakeup()

    def put(self, frame: bytes) -> bool:
        if len(self._waiting) >= self._max_frames or self._size_bytes + len(frame) > MAX_QUEUED_BYTES:
            return False
        self._waiting.append(frame)
        self._size_bytes += len(frame)
        self._wakeup.set()
        return True

    async def deliver(self, connection: Connection, protocol: str) -> None:
        stream = await connection.open(protocol)
        while True:
            await self._wakeup.wait()
            while self._waiting:
                batch, size_bytes = [], 0
                while self._waiting and size_bytes < _BATCH_BYTES:
                    batch.append(self._waiting.popleft())
                    size_bytes += len(batch[-1])
                await stream.send(*batch)
                self._size_bytes -= size_bytes


class Link:
    """Owns the two connections to a peer, and the tasks that serve them.

    Services add tasks and handlers before `run`. A `LinkError` or `Refusal` from one ends this link alone.
    """

    def __init__(self, control: Connection, hello: Hello, refuse: Callable[[Refusal], None]) -> None:
        self.control = control
        self.hello = hello
        self.peer_id = control.peer_id
        self.relay = control.pipe.relay
        self.peer_uses_proxy = False
        self.aside = False  # see `peers/side_links.py`
        self.rtt_s: float | None = None
        self.ended = trio.Event()
        self.tasks: list[Callable[[], Awaitable[None]]] = []
        self.control_handlers: dict[str, Handler] = {frames.NOTES: self._read_notes}
        self.bulk_handlers: dict[str, Handler] = {}
        self.note_handlers: dict[type, Callable[[Any], None]] = {Ping: self._on_ping, Pong: self._on_pong}
        self.refuse = refuse  # reports a fault that does not end the link
        self._bulk: Connection | None = None
        self._bulk_attached = trio.Event()
        self._notes = self.open_outbox(frames.NOTES)
        self._messages = self.open_outbox(frames.MESSAGES)
        self._message_rate = TokenBucket(MESSAGES_PER_S, MESSAGE_BURST)
        self._complaint_rate = TokenBucket(1, 1)
        self._pings: dict[int, trio.Event] = {}
        self._ping_numbers = itertools.count(1)
        self._leaving: P2pdError | None = None
        self._scope = trio.CancelScope()
        control.trust(CONTROL_WINDOW_BYTES)

    @property
    def introduced(self) -> bool:
        """It runs through a relay, or began so. That says nothing of whether either side can be dialled."""
        return bool(self.relay) or self.control.pipe.punched

    @property
    def dialled(self) -> bool:
        """This node dialled one of the peer's addresses."""
        return self.control.outbound and not self.introduced

    @property
    def traffic(self) -> tuple[int, int]:
        """Bytes sent and received."""
        pipes = [connection.pipe for connection in (self.control, self._bulk) if connection]
        return sum(pipe.sent_bytes for pipe in pipes), sum(pipe.received_bytes for pipe in pipes)

    @property
    def bulk_received_bytes(self) -> int:
        return self._bulk.pipe.received_bytes if self._bulk else 0

    @property
    def silent_s(self) -> float:
        return trio.current_time() - self.control.pipe.heard_at

    @property
    def is_open(self) -> bool:
        return not (self._leaving or self.control.pipe.failure)

    def attach_bulk(self, connection: Connection, caps: BandwidthCaps) -> None:
        if self._bulk or not self.is_open:
            raise LinkError("duplicate", "The link needs no bulk connection.")
        connection.trust(BULK_WINDOW_BYTES)
        if not connection.pipe.capped_below:
            connection.pipe.caps = caps
        self._bulk = connection
        self._bulk_attached.set()

    async def bulk(self) -> Connection:
        await self._bulk_attached.wait()
        assert self._bulk
        return self._bulk

    def open_outbox(self, protocol: str, max_frames: int = MAX_QUEUED_FRAMES) -> Outbox:
        outbox = Outbox(max_frames)
        self.tasks.append(partial(outbox.deliver, self.control, protocol))
        return outbox

    def post(self, body: NoteBody) -> None:
        """Notes are never dropped, since both sides keep state by them. A peer that lags is cut off."""
        if not self._leaving and not self._notes.put(Note(body=body).encode()):
            self.close(LinkError("stalled", "The peer stopped reading."))

    def send(self, payload: bytes) -> None:
        if self.is_open and len(payload) <= MAX_MESSAGE_BYTES:
            self._messages.put(payload)

    def may_deliver(self) -> bool:
        """Count one message or piece of gossip from the peer against its rate."""
        if not self.is_open:
            return False
        if self._message_rate.take():
            return True
        if self._complaint_rate.take():
            self.refuse(Refusal("too_fast", f"More than {MESSAGES_PER_S} messages a second."))
        return False

    async def ping(self, timeout_s: float) -> float | None:
        """The round trip, or None if there is no answer in time."""
        number, started_at = next(self._ping_numbers), trio.current_time()
        answered = self._pings[number] = trio.Event()
        self.post(Ping(number=number))
        try:
            with trio.move_on_after(timeout_s):
                if self.is_open:
                    await answered.wait()
        finally:
            del self._pings[number]
        return trio.current_time() - started_at if answered.is_set() and self.is_open else None

    def dismiss(self, why: P2pdError, last_message: bytes = b"") -> None:
        """Stop serving the peer now, and close once it has had a moment to read why."""
        if last_message:  # a notice could overtake it, and make the peer hang up
            self.send(last_message)
        else:
            self.post(OperatorNotice(problem=Problem.of(why)))
        self.retire(why)

    def retire(self, why: P2pdError) -> None:
        """As `dismiss`, without a word."""
        self._leaving = LinkError(why.reason, why.message)
        self._scope.deadline = min(self._scope.deadline, trio.current_time() + LINGER_S)

    def close(self, why: P2pdError) -> None:
        for connection in (self.control, self._bulk):
            if connection:
                connection.close(self._leaving or why)
        for waiting in self._pings.values():
            waiting.set()
        self._scope.cancel()

    async def run(self) -> P2pdError:
        """Serve the link until it ends, and return why it did."""
        self.tasks.append(partial(self._serve, self.control, self.control_handlers))
        try:
            with self._scope:
                async with trio.open_nursery() as self._nursery:
                    for task in (*self.tasks, self._serve_bulk, self._watch):
                        self._nursery.start_soon(self._run_task, task)
        finally:
            self.close(LinkError("closed", "The connection was closed."))
        assert self.control.pipe.failure
        return self.control.pipe.failure

    async def _run_task(self, task: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            await task(*arguments)
        except (LinkError, Refusal) as error:
            # A limit that the bulk pipe enforced reaches its tasks as a mere closed connection.
            bulk_failure = self._bulk.pipe.failure if self._bulk else None
            self.close(bulk_failure or error)

    async def _serve_bulk(self) -> None:
        with trio.move_on_after(BULK_TIMEOUT_S):
            await self._bulk_attached.wait()
        if self._bulk is None:
            raise LinkError("no_bulk", "The link's second connection never came.")
        await self._serve(self._bulk, self.bulk_handlers)

    async def _serve(self, connection: Connection, handlers: dict[str, Handler]) -> None:
        serving: set[str] = set()
        accepted: set[Stream] = set()

        async def handle(stream: Stream) -> None:
            protocol = await connection.agree(stream, handlers)
            if protocol and protocol not in serving:
                if protocol not in _MANY_STREAMS:
                    serving.add(protocol)
                await handlers[protocol](stream)
                serving.discard(protocol)
            await stream.reset()
            accepted.remove(stream)

        # Never stop accepting: libp2p's yamux would stop reading the whole connection.
        while len(accepted) <= frames.MAX_STREAMS:
            stream = await connection.accept()
            accepted.add(stream)
            self._nursery.start_soon(self._run_task, handle, stream)
        raise too_many_streams()

    async def _read_notes(self, stream: Stream) -> None:
        pacer = Pacer(NOTES_PER_S)
        while True:
            body = Note.decode(await stream.receive(frames.MAX_NOTE_BYTES)).body
            if self.is_open:
                self.note_handlers[type(body)](body)
            await pacer.spend(1)

    def _on_ping(self, ping: Ping) -> None:
        self.post(Pong(number=ping.number))

    def _on_pong(self, pong: Pong) -> None:
        if pong.number in self._pings:
            self._pings[pong.number].set()

    async def _keep_bulk_alive(self) -> None:
        """Proxies and routers close an idle connection, and bulk is idle for most of a round."""
        if self._bulk is None or self.relay:  # the links to the relay keep theirs alive
            return
        pipe = self._bulk.pipe
        is_fragile = pipe.proxy or pipe.remote.web or pipe.punched
        if is_fragile or trio.current_time() - pipe.heard_at > BULK_IDLE_S:
            await self._bulk.keep_alive()

    async def _watch(self) -> None:
        """A frozen peer, or one whose address is gone, never closes its end."""
        for _ in range(2):  # the first answer also waits for both sides' streams to open
            self.rtt_s = await self.ping(SILENCE_S / 4)

        def next_wait_s() -> float:
            return max(0, min(PING_INTERVAL_S, SILENCE_S - self.silent_s))

        while self.silent_s < SILENCE_S:
            await trio.sleep(next_wait_s())
            await self._keep_bulk_alive()
            if (rtt_s := await self.ping(next_wait_s() or _LAST_PING_S)) is not None:
                self.rtt_s = rtt_s if self.rtt_s is None else 0.7 * self.rtt_s + 0.3 * rtt_s
        raise LinkError("silent", f"The peer was silent for {SILENCE_S:g} s.")
