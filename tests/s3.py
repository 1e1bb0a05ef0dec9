"""An S3 server on loopback for the tests, and a proxy in front of it that counts requests and makes faults.

The server is moto's. With ARRAYSTORE_TEST_WEED set to the path of SeaweedFS's `weed`, it is that instead.
Endpoint and keys are always given, so that no other address is ever tried.
"""

import http.client
import itertools
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from arraystore import S3
from tools.bench import seaweed

KEY, SECRET = seaweed.KEY, seaweed.SECRET

# One request at a time: moto checks a put's condition and makes the put in two steps.
# It ends with its input, and so with the tests, however they end.
_MOTO = """
import logging, os, sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
logging.getLogger("werkzeug").setLevel(logging.ERROR)
app, lock = create_backend_app("s3"), threading.Lock()
def serial(environ, respond):
    with lock:
        return list(app(environ, respond))
server = make_server("127.0.0.1", 0, serial, threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
os._exit(0)
"""

_prefixes = itertools.count()


@contextmanager
def server(folder):
    """Yields the location of an empty bucket."""
    if weed := os.environ.get("ARRAYSTORE_TEST_WEED"):
        with seaweed.running(weed, Path(folder)) as bucket:
            yield bucket
        return
    environment = os.environ | {"MOTO_S3_DEFAULT_MAX_KEYS": "50"}  # so that listings have pages
    command = [sys.executable, "-c", _MOTO]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        try:
            port = int(process.stdout.readline())
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("PUT", "/tests")
            assert connection.getresponse().status == 200
            connection.close()
            yield S3(
                "s3://tests", endpoint=f"http://127.0.0.1:{port}", access_key_id=KEY, secret_access_key=SECRET
            )
        finally:
            process.kill()


def fresh(bucket):
    return replace(bucket, url=f"{bucket.url}/{next(_prefixes)}/x.arr")


def environment(location):
    """The variables under which the text of the location's URL means the same store."""
    return {"AWS_ENDPOINT_URL": location.endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


class Proxy(ThreadingHTTPServer):
    """`log` has "METHOD path" for each request. `rule` makes faults."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.log, self.headers, self.rules = target, [], [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def to(self, location):
        return replace(location, endpoint=f"http://127.0.0.1:{self.server_port}")

    def rule(self, pattern, action, times=1):
        """For the next requests that match: answer with a status or (status, body); "lose" the reply; "cut" its
        body short; "drop" the request; or call a function first."""
        self.rules.append([re.compile(pattern), action, times])

    def reset(self):
        self.log, self.headers, self.rules = [], [], []


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        line, action = f"{self.command} {self.path}", None
        self.server.log.append(line)
        self.server.headers.append(self.headers)
        for rule in self.server.rules:
            if rule[2] and rule[0].search(line):
                rule[2], action = rule[2] - 1, rule[1]
                break
        if callable(action):
            action = action()
        if isinstance(action, int | tuple):
            status, text = action if isinstance(action, tuple) else (action, b"")
            return self.answer(status, [("Content-Length", len(text)), ("ETag", '"0"')], text)
        self.close_connection = action in ("drop", "lose", "cut")
        if action == "drop":
            return None
        upstream = http.client.HTTPConnection(self.server.target.removeprefix("http://"))
        upstream.request(self.command, self.path, body, dict(self.headers))
        reply = upstream.getresponse()
        data = reply.read()
        upstream.close()
        if action != "lose":
            hops = (
                "connection",
                "transfer-encoding",
                *(("content-length",) if self.command != "HEAD" else ()),
            )
            kept = [(name, value) for name, value in reply.getheaders() if name.lower() not in hops]
            length = [("Content-Length", len(data))] if self.command != "HEAD" else []
            self.answer(reply.status, kept + length, data[: len(data) // 2] if action == "cut" else data)

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass
