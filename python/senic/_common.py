"""What blocking and asynchronous channels have in common."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Self, TypedDict

from . import _native

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, StrPath, WriteableBuffer


class Options(TypedDict, total=False):
    """The keywords of `connect`."""

    socket: StrPath | None
    """The path of the daemon's control socket."""
    window: int | None
    """How many bytes can be in flight or unread in each direction, from 4 KiB to 512 MiB."""
    latency: bool
    """Whether the channel goes before bulk channels, and on the fastest path."""
    group: str | None
    """The `[[group]]` of the configuration to whose rails the channel keeps."""


def start_connect(
    peer: str,
    port: int,
    timeout: float | None,
    *,
    socket: StrPath | None = None,
    window: int | None = None,
    latency: bool = False,
    group: str | None = None,
) -> _native.Connecting:
    limit = None if timeout is None else timedelta(seconds=timeout)
    return _native.Connecting(socket, (peer, port), limit, window, latency, group)


def hold(data: ReadableBuffer) -> memoryview:
    """Returns a view of a contiguous buffer, which keeps the buffer from changing its size."""
    view = memoryview(data)
    if not view.c_contiguous:
        raise BufferError("the buffer is not C-contiguous")
    return view


def bytes_to_receive(buffer: WriteableBuffer, nbytes: int) -> int:
    size = memoryview(buffer).nbytes
    if not 0 <= nbytes <= size:
        raise ValueError(f"nbytes must be from 0 to the buffer's {size} bytes")
    return nbytes or size


class BaseChannel:
    def __init__(self, native: _native.Channel) -> None:
        self._native = native
        self.peer = native.peer
        """The authenticated name of the node at the other end."""
        self.peer_uid = native.peer_uid
        """On an accepted channel, the id of the user who opened it."""
        self.peer_user = native.peer_user
        """On an accepted channel, that user's name, if there is one."""

    def close(self) -> None:
        """Ends the outgoing stream cleanly, and closes the channel. What was sent still arrives."""
        self._close(is_clean=True)

    def abort(self) -> None:
        """Closes the channel so that the other side gets an error after what was sent."""
        self._close(is_clean=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Closes the channel, or after an exception aborts it."""
        is_exit = isinstance(error, SystemExit) and not error.code
        self._close(is_clean=error is None or is_exit)

    def _close(self, is_clean: bool) -> None:
        self._native.close(is_clean)


class BaseListener:
    def __init__(
        self, port: int | None, peers: Iterable[str] | None, socket: StrPath | None
    ) -> None:
        names = None if peers is None else [peers] if isinstance(peers, str) else list(peers)
        self._native = _native.Listener(socket, port, names)
        self.port = self._native.port
        """The port that the listener has."""

    def close(self) -> None:
        """Frees the port, and aborts the channels that wait to be accepted."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
