"""One node's side of the `python` scenario. `mod.rs` has the same program in Rust."""

import socket
import ssl
import statistics
import sys
import time
from pathlib import Path
from typing import Protocol

PORT = 9000


class Connection(Protocol):
    def sendall(self, data: memoryview, /) -> None: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...
    def close(self) -> None: ...


def open_senic(is_client: bool) -> Connection:
    import senic

    if is_client:
        return senic.connect("b", PORT)
    with senic.listen(PORT) as listener:
        print("listening", flush=True)
        return listener.accept()


def open_ssl(is_client: bool, address: str, certificate: Path) -> Connection:
    if is_client:
        context = ssl.create_default_context(cafile=certificate)
        plain = socket.create_connection((address, PORT))
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        with socket.create_server((address, PORT)) as listener:
            print("listening", flush=True)
            plain = listener.accept()[0]
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return context.wrap_socket(plain, not is_client, server_hostname="b" if is_client else None)


def fill(connection: Connection, buffer: memoryview) -> None:
    done = connection.recv_into(buffer)
    while done < len(buffer):
        more = connection.recv_into(buffer[done:])
        if not more:
            raise EOFError("the other side has closed")
        done += more


def main() -> None:
    system, node, address, folder = sys.argv[1:5]
    size, reply_size, count = map(int, sys.argv[5:])
    pattern, is_client = Path(folder, "pattern").read_bytes(), node == "0"
    if system == "python-ssl":
        connection = open_ssl(is_client, address, Path(folder, "certificate.pem"))
    else:
        connection = open_senic(is_client)
    source, times = memoryview(pattern), []
    received = bytearray(reply_size if is_client else size)
    buffer, is_echo = memoryview(received), size == reply_size
    for number in range(count):
        message, reply = source[number : number + size], source[number : number + reply_size]
        if is_client:
            start = time.perf_counter()
            connection.sendall(message)
            fill(connection, buffer)
            times.append(time.perf_counter() - start)
        else:
            fill(connection, buffer)
            connection.sendall(reply)
        if not pattern.startswith(received, number):
            raise ValueError("a wrong byte has arrived")
        if not is_echo:
            fill(connection, buffer) if is_client else connection.sendall(reply)
    connection.close()
    if is_client:
        print(statistics.median_high(times[count // 4 :]))


main()
