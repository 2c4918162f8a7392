"""Tests of the package on two running nodes, a and b. `lab/tests/e2e/python.rs` runs them."""

import array
import asyncio
import errno
import importlib.util
import multiprocessing
import os
import pickle
import random
import select
import signal
import socket
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import senic
import senic.aio

B = os.environ["SENIC_SOCKET_OF_B"]
# Larger than a channel's window.
LARGE = random.Random(1).randbytes(12 << 20)


def send_from_child(port):
    with senic.connect("b", port) as channel:
        channel.send_message(b"from a child")


class Blocking(unittest.TestCase):
    def setUp(self):
        self.pool = self.enterContext(ThreadPoolExecutor())
        self.listener = self.enterContext(senic.listen(socket=B))
        self.listener.settimeout(20)
        self.near = self.enterContext(senic.connect("b", self.listener.port))
        self.far = self.enterContext(self.listener.accept())

    def test_the_names_of_nodes_and_users(self):
        self.assertEqual((senic.node_name(), senic.peers()), ("a", ["b"]))
        self.assertEqual((self.near.peer, self.far.peer, self.far.peer_uid), ("b", "a", 0))

    def test_a_stream_is_like_a_sockets(self):
        self.near.sendall(b"one")
        self.assertEqual(self.near.send(memoryview(b" two")), 4)
        self.near.shutdown(socket.SHUT_WR)
        self.assertEqual(self.far.recv(2), b"on")
        self.assertEqual(self.far.recv(100, socket.MSG_WAITALL), b"e two")
        self.assertEqual(self.far.recv(100), b"")
        self.far.sendall(LARGE[:1000])
        self.far.close()
        self.assertEqual(self.near.recv(2000, socket.MSG_WAITALL), LARGE[:1000])

    def test_any_contiguous_buffer_is_sent_and_received_into(self):
        source, target = array.array("I", LARGE), array.array("d", bytes(len(LARGE)))
        sending = self.pool.submit(self.near.sendall, source)
        self.assertEqual(self.far.recv_into(target, flags=socket.MSG_WAITALL), len(LARGE))
        self.assertTrue(target.tobytes() == LARGE)
        sending.result()
        self.assertRaises(BufferError, self.far.recv_into, b"read-only")
        self.assertRaises(ValueError, self.far.recv_into, bytearray(1), 2)
        self.assertRaises(TypeError, self.near.sendall, "text")

    @unittest.skipUnless(importlib.util.find_spec("numpy"), "needs NumPy")
    def test_numpy_arrays(self):
        import numpy

        source = numpy.arange(600, dtype=numpy.float16).reshape(20, 30)
        target = numpy.zeros_like(source)
        self.assertRaises(BufferError, self.near.send_message, source.T)
        self.near.sendall(source[:0])
        self.near.send_message(source)
        self.far.recv_into(target, flags=socket.MSG_WAITALL)
        self.assertTrue((source == target).all())

    def test_messages_of_several_threads_stay_whole(self):
        messages = [LARGE, b"", LARGE[1:], b"short"]
        sending = self.pool.map(self.near.send_message, messages)
        received = [self.far.recv_message() for _ in messages]
        self.assertTrue(sorted(received) == sorted(messages))
        list(sending)
        self.near.close()
        self.assertIsNone(self.far.recv_message())

    def test_a_message_that_times_out_half_way_is_never_taken_for_whole(self):
        self.near.settimeout(0.2)
        self.assertRaises(TimeoutError, self.near.send_message, LARGE * 4)
        self.near.close()
        self.assertRaises(ConnectionResetError, self.far.recv_message)

    def test_an_exception_cuts_the_stream_off(self):
        with self.assertRaises(KeyError), self.near:
            self.near.sendall(b"half")
            raise KeyError
        self.assertEqual(self.far.recv(10), b"half")
        self.assertRaises(ConnectionResetError, self.far.recv, 10)
        self.assertRaises(BrokenPipeError, self.far.sendall, LARGE)

    def test_errors_are_the_usual_ones(self):
        self.assertRaises(socket.gaierror, senic.connect, "nobody", 1)
        self.assertRaises(ConnectionRefusedError, senic.connect, "b", 1)
        self.assertRaises(ConnectionRefusedError, senic.listen, 1, socket="/nonexistent")
        with self.assertRaises(OSError) as caught:
            senic.listen(self.listener.port, socket=B)
        self.assertEqual(caught.exception.errno, errno.EADDRINUSE)
        self.far.settimeout(0.01)
        self.assertRaises(TimeoutError, self.far.recv, 1)
        self.far.setblocking(False)
        descriptor = self.far.fileno()
        self.assertRaises(BlockingIOError, self.far.recv, 1)
        self.near.sendall(b"!")
        self.assertEqual(select.select([descriptor], [], [], 20)[0], [descriptor])

    def test_close_ends_another_threads_wait(self):
        waits = [self.pool.submit(self.far.recv, 1), self.pool.submit(self.listener.accept)]
        time.sleep(0.05)
        self.far.close()
        self.listener.close()
        self.assertEqual([wait.exception(20).errno for wait in waits], [errno.EBADF] * 2)

    def test_ctrl_c_interrupts_every_wait(self):
        def interrupt(wait, *arguments):
            with self.assertRaises(KeyboardInterrupt):
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                wait(*arguments)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupt(self.listener.accept)
        interrupt(self.near.recv, 1)
        interrupt(self.near.recv_into, bytearray(1))
        interrupt(self.near.recv_message)
        interrupt(self.near.sendall, LARGE * 4)
        interrupt(self.near.finish)
        daemon = int(os.environ["SENIC_PID_OF_B"])
        os.kill(daemon, signal.SIGSTOP)
        self.addCleanup(os.kill, daemon, signal.SIGCONT)
        interrupt(senic.connect, "b", 1)
        interrupt(lambda: senic.listen(2, socket=B))

    def test_multiprocessing(self):
        for method in ["fork", "spawn", "forkserver"]:
            context = multiprocessing.get_context(method)
            child = context.Process(target=send_from_child, args=[self.listener.port])
            child.start()
            with self.listener.accept() as channel:
                self.assertEqual(channel.recv_message(), b"from a child")
            child.join()
            self.assertEqual(child.exitcode, 0)

    def test_a_forked_child_neither_harms_nor_holds_its_parents_channel(self):
        context = multiprocessing.get_context("fork")
        has_tried, may_end = context.Event(), context.Event()

        def in_child():
            self.assertRaises(OSError, self.near.sendall, b"wrong")
            self.near.close()
            has_tried.set()
            may_end.wait(20)

        child = context.Process(target=in_child)
        child.start()
        self.assertTrue(has_tried.wait(20))
        self.near.sendall(b"right")
        self.near.close()
        self.assertEqual(self.far.recv(10, socket.MSG_WAITALL), b"right")
        self.far.settimeout(10)
        self.assertRaises(BrokenPipeError, self.far.sendall, LARGE * 4)
        may_end.set()
        child.join()

    def test_files(self):
        with self.near.makefile("wb") as file:
            pickle.dump({"step": 7}, file)
            file.write("é\n".encode())
        self.near.close()
        with self.far.makefile("rb") as file:
            self.assertEqual((pickle.load(file), file.read()), ({"step": 7}, "é\n".encode()))


class Asynchronous(unittest.IsolatedAsyncioTestCase):
    async def test_streams(self):
        async def echo(reader, writer):
            writer.write(f"{writer.get_extra_info('peer')}\n".encode())
            while data := await reader.read(1 << 20):
                writer.write(data)
                await writer.drain()
            writer.close()

        async with await senic.aio.start_server(echo, socket=B) as server:
            reader, writer = await senic.aio.open_connection("b", server.port)
            self.assertEqual(await reader.readline(), b"a\n")
            data = bytearray(LARGE)
            writer.write(data)
            data.clear()
            writer.write_eof()
            self.assertTrue(await reader.read() == LARGE)
            writer.close()
            await writer.wait_closed()

    async def test_a_stream_that_is_cut_off_is_an_error(self):
        with senic.aio.listen(socket=B) as listener:
            reader, writer = await senic.aio.open_connection("b", listener.port)
            (await listener.accept()).abort()
            with self.assertRaises(ConnectionResetError):
                await reader.read()

    async def test_a_handler_that_fails_cuts_its_stream_off(self):
        async def fail(reader, writer):
            writer.write(b"half")
            raise asyncio.CancelledError

        async with await senic.aio.start_server(fail, socket=B) as server:
            async with await senic.aio.connect("b", server.port) as channel:
                self.assertEqual(await channel.recv(10), b"half")
                with self.assertRaises(ConnectionResetError):
                    await channel.recv(10)

    async def test_messages_and_cancellation(self):
        with senic.aio.listen(socket=B) as listener:
            near, far = await senic.aio.connect("b", listener.port), await listener.accept()
        with self.assertRaises(TimeoutError):
            await asyncio.wait_for(far.recv_message(), 0.01)
        sending = asyncio.gather(near.send_message(LARGE), near.sendall(b"ab"), near.finish())
        self.assertTrue(await far.recv_message() == LARGE)
        buffer = bytearray(2)
        self.assertEqual((await far.recv_into(buffer), buffer, await far.recv(1)), (2, b"ab", b""))
        await sending
        waiting = asyncio.create_task(near.recv(1))
        await asyncio.sleep(0)
        near.close()
        with self.assertRaises(OSError):
            await waiting


if __name__ == "__main__":
    unittest.main()
