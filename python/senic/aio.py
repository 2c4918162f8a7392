"""Channels for `asyncio`: its streams, and channels with the methods of `senic.Channel`."""

from __future__ import annotations

import asyncio
import errno
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from . import _native
from ._common import (
    BaseChannel,
    BaseListener,
    Options,
    bytes_to_receive,
    hold,
    start_connect,
)
from ._transport import Transport

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, StrPath, WriteableBuffer

__all__ = ["Channel", "Listener", "Server", "connect", "listen", "open_connection", "start_server"]

_T = TypeVar("_T")
_Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None] | None]

# How many bytes a `StreamReader` buffers by default, as in asyncio.
_LIMIT = 1 << 16
_ACCEPT_RETRY_SECONDS = 0.1


async def connect(
    peer: str, port: int, timeout: float | None = None, **options: Unpack[Options]
) -> Channel:
    """Opens a channel. `timeout` is how long to wait for a peer that does not answer."""
    connecting = start_connect(peer, port, timeout, **options)
    return Channel(await _Waiter(connecting.fileno).retry(lambda: connecting.finish(0)))


def listen(
    port: int | None = None, *, peers: Iterable[str] | None = None, socket: StrPath | None = None
) -> Listener:
    """Listens on a port, or with none on a free one, for these peers or for all."""
    return Listener(port, peers, socket)


async def open_connection(
    peer: str, port: int, *, limit: int = _LIMIT, **options: Unpack[Options]
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Like `asyncio.open_connection`."""
    channel, reader = await connect(peer, port, **options), asyncio.StreamReader(limit)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport = Transport(channel._native, protocol)
    return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())


async def start_server(
    handler: _Handler,
    port: int | None = None,
    *,
    limit: int = _LIMIT,
    peers: Iterable[str] | None = None,
    socket: StrPath | None = None,
) -> Server:
    """Like `asyncio.start_server`. `writer.get_extra_info("peer")` names the other node."""
    return Server(listen(port, peers=peers, socket=socket), handler, limit)


class _Waiter:
    """Lets one task at a time wait for a descriptor."""

    def __init__(self, fileno: Callable[[], int]) -> None:
        self._fileno = fileno
        self._wake: Callable[[], None] | None = None

    async def retry(self, call: Callable[[], _T]) -> _T:
        if self._wake:
            raise OSError(errno.EBUSY, "another task is waiting to do the same")
        while True:
            try:
                return call()
            except BlockingIOError:
                pass
            await self._until_readable()

    async def _until_readable(self) -> None:
        loop, descriptor, is_ready = asyncio.get_running_loop(), self._fileno(), asyncio.Event()

        def wake() -> None:
            if not is_ready.is_set():
                loop.remove_reader(descriptor)
                is_ready.set()

        loop.add_reader(descriptor, wake)
        self._wake = wake
        try:
            await is_ready.wait()
        finally:
            wake()
            self._wake = None

    def release(self) -> None:
        """Lets go of the descriptor, which is about to be closed, and wakes the task."""
        if self._wake:
            self._wake()


class Listener(BaseListener):
    """Accepts channels on one port."""

    def __init__(
        self, port: int | None, peers: Iterable[str] | None, socket: StrPath | None
    ) -> None:
        super().__init__(port, peers, socket)
        self._waiter = _Waiter(self._native.fileno)

    async def accept(self) -> Channel:
        """Waits for the next channel. Cancelling the call loses none."""
        return Channel(await self._waiter.retry(lambda: self._native.accept(0)))

    def close(self) -> None:
        self._waiter.release()
        super().close()


class Channel(BaseChannel):
    """Like `senic.Channel`. One task may receive at a time, and any number may send."""

    def __init__(self, native: _native.Channel) -> None:
        super().__init__(native)
        self._reading, self._writing = _Waiter(native.read_fileno), _Waiter(native.write_fileno)
        self._sending = asyncio.Lock()

    async def recv(self, size: int) -> bytes:
        """Returns up to `size` bytes, and none at the end. Cancelling the call loses none."""
        return await self._reading.retry(lambda: self._native.recv(size, 0))

    async def recv_into(self, buffer: WriteableBuffer, nbytes: int = 0) -> int:
        """Receives into any contiguous buffer, and returns how many bytes."""
        end = bytes_to_receive(buffer, nbytes)
        return await self._reading.retry(lambda: self._native.recv_into(buffer, 0, end, False, 0))

    async def recv_message(self) -> bytes | None:
        """Returns the next message, or `None` at the end. Cancelling the call loses no byte."""
        return await self._reading.retry(lambda: self._native.recv_message(0))

    async def sendall(self, data: ReadableBuffer) -> None:
        """Sends all of a contiguous buffer."""
        with hold(data) as view:
            async with self._sending:
                await self._send(view, is_part=False)

    async def send_message(self, data: ReadableBuffer) -> None:
        """Sends one message. Cancelling one that is larger than the window cuts the stream off."""
        with hold(data) as view:
            async with self._sending:
                await self._writing.retry(lambda: self._native.begin_message(view.nbytes, 0))
                try:
                    await self._send(view, is_part=True)
                except BaseException:
                    self._native.cut_off()
                    raise

    def shutdown(self) -> None:
        """Ends the outgoing stream cleanly. Receiving goes on."""
        self._native.shutdown()

    async def finish(self) -> None:
        """Ends the outgoing stream, and waits until the other side has read it to its end."""
        async with self._sending:
            await self._writing.retry(lambda: self._native.finish(0))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        self.__exit__(*exception)

    async def _send(self, view: memoryview, is_part: bool) -> None:
        done = 0

        def send() -> int:
            return self._native.send(view, done, is_part, 0)

        while done < view.nbytes:
            done += await self._writing.retry(send)

    def _close(self, is_clean: bool) -> None:
        self._reading.release()
        self._writing.release()
        super()._close(is_clean)


class Server:
    """Calls a handler with the streams of each channel that comes to a port."""

    def __init__(self, listener: Listener, handler: _Handler, limit: int) -> None:
        self.port = listener.port
        """The port that the server has."""
        self._listener = listener
        self._task = asyncio.create_task(self._accept(handler, limit))

    async def serve_forever(self) -> None:
        """Waits until the server is closed. Raises an `OSError` if senicd stops."""
        await self._task

    def close(self) -> None:
        """Frees the port. The channels that have been accepted stay open."""
        self._task.cancel()
        self._listener.close()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._task])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
        await self.wait_closed()

    async def _accept(self, handler: _Handler, limit: int) -> None:
        async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                if inspect.isawaitable(outcome := handler(reader, writer)):
                    await outcome
            except BaseException:
                # asyncio would close the transport, and half a reply would then seem whole.
                writer.transport.abort()
                raise

        with self._listener:
            while True:
                try:
                    channel = await self._listener.accept()
                    protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader(limit), handle)
                    Transport(channel._native, protocol)
                except ConnectionError:
                    raise
                except OSError as error:
                    context = {"message": "cannot accept a channel", "exception": error}
                    asyncio.get_running_loop().call_exception_handler(context)
                    await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
