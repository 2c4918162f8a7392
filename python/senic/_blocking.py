"""Channels and listeners that are used like sockets."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterable
from socket import MSG_WAITALL, SHUT_RD, SHUT_WR
from typing import IO, TYPE_CHECKING, Any, Unpack, cast

from . import _native
from ._common import (
    BaseChannel,
    BaseListener,
    Options,
    bytes_to_receive,
    hold,
    start_connect,
)

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, StrPath, WriteableBuffer


def connect(
    peer: str, port: int, timeout: float | None = None, **options: Unpack[Options]
) -> Channel:
    """Opens a channel to a port on a peer, or on this node.

    `timeout` is how long to wait for a peer that does not answer, by default 8 s. As with
    `socket.create_connection`, it also becomes the channel's timeout.
    """
    # The daemon enforces the timeout and names the cause, unless it is stuck.
    limit = None if timeout is None else timeout + 0.5
    channel = Channel(start_connect(peer, port, timeout, **options).finish(limit))
    channel.settimeout(timeout)
    return channel


def listen(
    port: int | None = None, *, peers: Iterable[str] | None = None, socket: StrPath | None = None
) -> Listener:
    """Listens on a port, or with none on a free one, for these peers or for all."""
    return Listener(port, peers, socket)


def node_name(*, socket: StrPath | None = None) -> str:
    """Returns the name of this node."""
    return _native.node(socket)[0]


def peers(*, socket: StrPath | None = None) -> list[str]:
    """Returns the names of the other nodes, whether they are up or not."""
    return _native.node(socket)[1]


class _Timeout:
    _timeout: float | None = None

    def settimeout(self, seconds: float | None) -> None:
        """Sets how long a call waits without progress before it raises `TimeoutError`."""
        if seconds is not None and not seconds >= 0:
            raise ValueError("a timeout cannot be negative")
        self._timeout = seconds

    def gettimeout(self) -> float | None:
        return self._timeout

    def setblocking(self, blocking: bool) -> None:
        """With false, a call that would have to wait raises `BlockingIOError`."""
        self.settimeout(None if blocking else 0.0)


class Listener(BaseListener, _Timeout):
    """Accepts channels on one port. The child of a `fork` can accept on it too."""

    def accept(self) -> Channel:
        """Waits for the next channel, which is blocking and has no timeout."""
        return Channel(self._native.accept(self._timeout))

    def fileno(self) -> int:
        """Returns a descriptor that is readable while a channel waits."""
        return self._native.fileno()


class Channel(BaseChannel, _Timeout):
    """A reliable and ordered connection to a program on a node.

    If the other side goes away without ending its stream, a receive raises `ConnectionResetError`
    after the last byte. A channel works only in the process that has opened or accepted it.
    """

    def __init__(self, native: _native.Channel) -> None:
        super().__init__(native)
        self._sending_message = threading.Lock()

    def recv(self, size: int, flags: int = 0) -> bytes:
        """Returns up to `size` bytes, and none at the end. The only flag is `MSG_WAITALL`."""
        if not flags:
            return self._native.recv(size, self._timeout)
        buffer = bytearray(size)
        return bytes(memoryview(buffer)[: self.recv_into(buffer, size, flags)])

    def recv_into(self, buffer: WriteableBuffer, nbytes: int = 0, flags: int = 0) -> int:
        """Receives into any contiguous buffer, and returns how many bytes.

        With the flag `MSG_WAITALL`, the count is short only at the end of the stream, or if the
        timeout passes after the first byte.
        """
        end = bytes_to_receive(buffer, nbytes)
        if flags not in (0, MSG_WAITALL):
            raise ValueError("the only flag is MSG_WAITALL")
        done = more = self._native.recv_into(buffer, 0, end, flags != 0, self._timeout)
        while flags and more and done < end:
            try:
                more = self._native.recv_into(buffer, done, end, True, self._timeout)
            except (TimeoutError, BlockingIOError):
                break
            done += more
        return done

    def recv_message(self) -> bytes | None:
        """Returns the next message whole, or `None` at the end.

        The timeout limits the whole call, and loses no byte.
        """
        return self._native.recv_message(self._timeout)

    def send(self, data: ReadableBuffer) -> int:
        """Sends some of a contiguous buffer, and returns how many bytes."""
        return self._native.send(data, 0, False, self._timeout)

    def sendall(self, data: ReadableBuffer) -> None:
        """Sends all of a contiguous buffer."""
        with hold(data) as view:
            done = 0
            while done < view.nbytes:
                done += self._native.send(view, done, False, self._timeout)

    def send_message(self, data: ReadableBuffer) -> None:
        """Sends a contiguous buffer of up to 1 GiB as one message.

        An exception half-way cuts the stream off. A timeout can cause that only for a message that
        is larger than the window. A non-blocking channel waits for the rest of such a message.
        """
        with hold(data) as view, self._sending_message:
            self._native.begin_message(view.nbytes, self._timeout)
            try:
                done = 0
                while done < view.nbytes:
                    done += self._native.send(view, done, True, self._timeout or None)
            except BaseException:
                self._native.cut_off()
                raise

    def shutdown(self, how: int = SHUT_WR) -> None:
        """Ends the outgoing stream cleanly, unless `how` is `SHUT_RD`. Receiving goes on."""
        if how != SHUT_RD:
            self._native.shutdown()

    def finish(self) -> None:
        """Ends the outgoing stream, and waits until the other side has read it to its end."""
        self._native.finish(self._timeout)

    def fileno(self) -> int:
        """Returns a descriptor for `select`, which is readable when a receive is worth trying.

        It stays readable until a non-blocking receive has raised `BlockingIOError`.
        """
        return self._native.read_fileno()

    def write_fileno(self) -> int:
        """Like `fileno`, for sending. This descriptor too becomes *readable*."""
        return self._native.write_fileno()

    def makefile(self, mode: str = "r", *, encoding: str | None = None) -> IO[Any]:
        """Returns a buffered file, for `pickle` and the like. Close it before the channel."""
        raw = _RawFile(self)
        match "".join(sorted(mode.replace("b", ""))):
            case "r":
                file: Any = io.BufferedReader(raw)
            case "w":
                file = io.BufferedWriter(raw)
            case "rw":
                file = io.BufferedRWPair(raw, raw)
            case _:
                raise ValueError(f"the mode {mode!r} may have only r, w and b")
        return cast("IO[Any]", file if "b" in mode else io.TextIOWrapper(file, encoding))


class _RawFile(io.RawIOBase):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        return self._channel.recv_into(buffer)

    def write(self, data: ReadableBuffer) -> int:
        return self._channel.send(data)
