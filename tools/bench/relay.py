"""A relay in front of a server on loopback, which counts requests without a body and delays each."""

import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from socketserver import BaseRequestHandler, ThreadingTCPServer

from arraystore import S3


class Relay(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, location: S3, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream = "127.0.0.1", int(str(location.endpoint).rpartition(":")[2])
        self.location = replace(location, endpoint=f"http://127.0.0.1:{self.server_address[1]}")
        self.delay, self.requests, self.lock = delay, 0, threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class _Connection(BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        with socket.create_connection(self.server.upstream) as upstream, suppress(OSError):
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._replies, args=(upstream,), daemon=True).start()
            while data := self.request.recv(1 << 16):
                with self.server.lock:
                    self.server.requests += data.count(b" HTTP/1.1\r\n")
                time.sleep(self.server.delay)
                upstream.sendall(data)

    def _replies(self, upstream: socket.socket) -> None:
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while size := upstream.recv_into(buffer):
                self.request.sendall(buffer[:size])
            self.request.shutdown(socket.SHUT_RDWR)
