"""A SeaweedFS server of our own, with every port on loopback and its telemetry off."""

import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from arraystore import S3

KEY, SECRET = "loopback-key-id", "loopback-secret-key"
BUCKET = "tests"

_SERVICES = ("master", "volume", "filer", "s3")
_START_SECONDS = 60


@contextmanager
def running(weed: str, folder: Path) -> Iterator[S3]:
    """Start the program `weed` with its data in `folder`, and yield the location of an empty bucket."""
    ports = _free_ports([f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")])
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "master.electionTimeout": "1s",
        "master.raftHashicorp": "true",
        "volume.max": 32,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
        **ports,
    }
    command = [weed, "-logtostderr", "server", *(f"-{name}={value}" for name, value in flags.items())]
    log = folder / "weed.log"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process,
    ):
        try:
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(ports):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield S3(f"s3://{BUCKET}", endpoint=endpoint, access_key_id=KEY, secret_access_key=SECRET)
        finally:
            process.kill()


def _free_ports(names: list[str]) -> dict[str, int]:
    with ExitStack() as stack:
        return {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }


def _is_ready(ports: dict[str, int]) -> bool:
    """A file put through the filer makes the bucket, and needs the master and a volume to be up."""
    return (
        _status(ports["s3.port"], "GET", "/status") == 200
        and _status(ports["filer.port"], "PUT", f"/buckets/{BUCKET}/ready", bytes(4096)) == 201
        and _status(ports["filer.port"], "DELETE", f"/buckets/{BUCKET}/ready") == 204
    )


def _status(port: int, method: str, path: str, body: bytes | None = None) -> int | None:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request(method, path, body)
        return connection.getresponse().status
    except OSError:
        return None
    finally:
        connection.close()
