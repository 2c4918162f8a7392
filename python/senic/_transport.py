"""The transport under asyncio's streams."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any

from . import _native

# The protocol is told to pause while more bytes than this wait for room in the channel.
_HIGH_WATER = 1 << 16
_RECV_BYTES = 1 << 18


class Transport(asyncio.Transport):
    def __init__(self, channel: _native.Channel, protocol: asyncio.Protocol) -> None:
        names = ("peer", "peer_uid", "peer_user")
        extra = {name: getattr(channel, name) for name in names}
        super().__init__(extra | {"peername": channel.peer})
        self._channel, self._protocol, self._loop = channel, protocol, asyncio.get_running_loop()
        self._read_fd, self._write_fd = channel.read_fileno(), channel.write_fileno()
        self._unsent: deque[memoryview] = deque()
        self._unsent_bytes = 0
        self._is_writing_paused = self._wants_eof = self._has_read_eof = False
        self._is_closing = self._is_closed = False
        protocol.connection_made(self)
        self.resume_reading()

    def pause_reading(self) -> None:
        if not self._is_closing:
            self._loop.remove_reader(self._read_fd)

    def resume_reading(self) -> None:
        if not self._is_closing and not self._has_read_eof:
            self._loop.add_reader(self._read_fd, self._receive)

    def write(self, data: Any) -> None:
        if self._wants_eof:
            raise RuntimeError("cannot write after write_eof()")
        view = memoryview(data)
        if self._is_closing or not view.nbytes:
            return
        self._unsent.append(view.cast("B"))
        self._unsent_bytes += view.nbytes
        if len(self._unsent) == 1:
            self._send()
        # The caller may change its buffer once this call has returned.
        if self._unsent and not isinstance(data, bytes):
            self._unsent[-1] = memoryview(bytes(self._unsent[-1]))
        if self._unsent_bytes > _HIGH_WATER and not self._is_writing_paused:
            self._is_writing_paused = True
            self._protocol.pause_writing()

    def get_write_buffer_size(self) -> int:
        return self._unsent_bytes

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if not self._is_closing:
            self._wants_eof = True
            self._send()

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        if not self._is_closing:
            self.pause_reading()
            self._is_closing = True
            self._send()

    def abort(self) -> None:
        self._end(is_clean=False)

    def _receive(self) -> None:
        try:
            data = self._channel.recv(_RECV_BYTES, 0)
        except BlockingIOError:
            return
        except OSError as error:
            return self._end(is_clean=False, error=error)
        if data:
            return self._protocol.data_received(data)
        self._has_read_eof = True
        self.pause_reading()
        if not self._protocol.eof_received():
            self.close()

    def _send(self) -> None:
        """Sends what there is room for. Once nothing is left, does what has waited for that."""
        try:
            while self._unsent:
                sent = self._channel.send(self._unsent[0], 0, False, 0)
                self._unsent_bytes -= sent
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
            if self._wants_eof:
                self._channel.shutdown()
        except BlockingIOError:
            return self._loop.add_reader(self._write_fd, self._send)
        except OSError as error:
            return self._end(is_clean=False, error=error)
        self._loop.remove_reader(self._write_fd)
        if self._is_closing:
            self._end(is_clean=True)
        elif self._is_writing_paused:
            self._is_writing_paused = False
            self._protocol.resume_writing()

    def _end(self, is_clean: bool, error: OSError | None = None) -> None:
        if self._is_closed:
            return
        self._is_closing = self._is_closed = True
        self._loop.remove_reader(self._read_fd)
        self._loop.remove_reader(self._write_fd)
        self._unsent.clear()
        self._unsent_bytes = 0
        self._channel.close(is_clean)
        self._loop.call_soon(self._protocol.connection_lost, error)
