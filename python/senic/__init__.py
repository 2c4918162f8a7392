"""Encrypted channels to other nodes, over all of their NICs at once.

A channel is used like a connected `socket`. The module `senic.aio` has the same for `asyncio`.
Every call finds the daemon at `socket`, or else at `$SENIC_SOCKET` or `/run/senic/senicd.sock`.
"""

from ._blocking import Channel, Listener, connect, listen, node_name, peers

__all__ = ["Channel", "Listener", "connect", "listen", "node_name", "peers"]
