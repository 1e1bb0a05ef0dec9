"""Requests to the objects under one prefix, with retries, and errors that never quote a secret."""

import errno
import os
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from types import ModuleType
from typing import IO, TypeVar

import numpy as np

from arraystore.runtime.errors import InvalidError, StorageError
from arraystore.storage.disk.files import MissingError, TakenError
from arraystore.storage.s3 import runtime
from arraystore.storage.s3.address import S3, SECRET_VARIABLES, check_endpoint, check_variables

T = TypeVar("T")

RETRIES = 8  # of a request that timed out, lost its connection, or was answered 429 or 5xx
FIRST_PAUSE = 0.1  # seconds; it grows at random, up to five
PART_BYTES = 8 << 20

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_NO_BYTES = np.empty(0, np.uint8)


class Bucket:
    """Paths are relative to the prefix. Thread-safe, and usable after a fork."""

    def __init__(self, address: S3) -> None:
        self.address = address
        self.endpoint = address.endpoint or _endpoint_from_environment()
        self._prefix = address.prefix + "/" if address.prefix else ""
        variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        check_variables(variables)
        self._key = replace(address, url=f"s3://{address.bucket}"), variables, RETRIES, FIRST_PAUSE
        runtime.client(self._key, self._connect)  # so that bad settings are reported at once

    def url(self, path: str) -> str:
        return f"{self.address.url}/{path}".rstrip("/")

    def get(self, path: str) -> bytes:
        return self._request("read", path, lambda s3, client, key: bytes(s3.get(client, key).bytes()))

    def get_range(self, path: str, start: int, stop: int) -> np.ndarray:
        """Fewer bytes than asked for, if the object ends early."""
        try:
            data = self._request(
                "read", path, lambda s3, client, key: s3.get_range(client, key, start=start, end=stop)
            )
        except StorageError as error:
            if error.errno == errno.ERANGE:
                return _NO_BYTES
            raise
        return np.frombuffer(data, np.uint8)

    def size(self, path: str) -> int:
        return int(self._request("look at", path, lambda s3, client, key: s3.head(client, key)["size"]))

    def entries(self, folder: str) -> tuple[dict[str, int], list[str]]:
        """The size of each object directly in a folder, and the folders in it. obstore follows the pages."""
        found = self._request(
            "list", folder, lambda s3, client, key: s3.list_with_delimiter(client, key or None)
        )
        start = len(f"{self._prefix}{folder}/" if folder else self._prefix)
        sizes = {entry["path"][start:]: entry["size"] for entry in found["objects"]}
        sizes.pop("", None)  # the marker that some tools make for a folder
        return sizes, [path[start:] for path in found["common_prefixes"] if path[start:]]

    def put(self, path: str, data: bytes | memoryview, *, only_new: bool = False) -> None:
        mode = "create" if only_new else "overwrite"
        self._request(
            "write", path, lambda s3, client, key: s3.put(client, key, data, mode=mode, use_multipart=False)
        )

    def put_file(self, path: str, file: IO[bytes], parallel: int) -> None:
        """Upload in parts. The object appears whole or not at all."""
        options = {"use_multipart": True, "chunk_size": PART_BYTES, "max_concurrency": parallel}
        self._request("write", path, lambda s3, client, key: s3.put(client, key, file, **options))

    def delete(self, path: str) -> None:
        self._request("remove", path, lambda s3, client, key: s3.delete(client, key))

    def _request(self, action: str, path: str, send: Callable[[ModuleType, object, str], T]) -> T:
        s3, client = runtime.library().functions, runtime.client(self._key, self._connect)
        try:
            return send(s3, client, (self._prefix + path).rstrip("/"))
        except Exception as error:
            if not isinstance(error, OSError) and "obstore" not in type(error).__module__:
                raise
            kind, text = type(error).__name__, str(error)
        # Raised out here, so that the server's reply is not chained to it: some replies quote the keys.
        raise self._failure(f"cannot {action} {self.url(path)}", kind, text)

    def _failure(self, what: str, kind: str, text: str) -> StorageError:
        status = int(match[1]) if (match := _STATUS.search(text)) else None
        code = match[1] if (match := _CODE.search(text)) else ""
        server = self.endpoint or "Amazon S3"
        answer = f"{server} answered {status} {code}".rstrip() if status else f"{server} answered {code}"
        if code == "NoSuchBucket":
            return StorageError(errno.ENXIO, f"{what}: {server} has no such bucket; create it first")
        if kind == "FileNotFoundError":
            return MissingError(errno.ENOENT, f"{what}: there is no such object")
        if kind in ("AlreadyExistsError", "PreconditionError"):
            return TakenError(errno.EEXIST, f"{what}: it exists already")
        if status in (401, 403) or code == "AccessDenied":
            remedy = (
                "check the keys, and that they may get and list objects here, and to write, put and delete"
            )
            return StorageError(errno.EACCES, f"{what}: {answer}; {remedy}")
        if status == 416:
            return StorageError(errno.ERANGE, f"{what}: {answer}")
        if status == 501:
            return StorageError(errno.ENOTSUP, f"{what}: {answer}")
        if "redirect" in text.lower() or code == "AuthorizationHeaderMalformed":
            return StorageError(
                errno.EIO, f"{what}: the bucket is in another region; set region= or AWS_REGION"
            )
        if status:
            return StorageError(errno.EIO, f"{what}: {answer}")
        remedy = "check the endpoint and the network"
        if not (self.address.access_key_id or self.address.anonymous or "AWS_ACCESS_KEY_ID" in os.environ):
            remedy += ", and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY unless this machine has a role"
        return StorageError(errno.EIO, f"{what}: no answer from {server} ({self._scrubbed(text)}); {remedy}")

    def _scrubbed(self, text: str) -> str:
        given = self.address.access_key_id, self.address.secret_access_key, self.address.session_token
        text = text.partition("\n")[0].rpartition(" - ")[2]
        for secret in filter(None, (*given, *map(os.environ.get, SECRET_VARIABLES))):
            text = text.replace(secret, "...")
        return text[:200]

    def _connect(self, library: runtime.Library) -> object:
        address = self.address
        config: dict[str, object] = {"conditional_put": "etag"}
        options: dict[str, object] = {"timeout": timedelta(minutes=5)}  # a segment may go up a slow line
        provider = None
        if self.endpoint:
            config["endpoint"] = self.endpoint.rstrip("/")
            if "AWS_ENDPOINT_URL_S3" in os.environ:  # it would win otherwise
                config["aws_endpoint_url_s3"] = config["endpoint"]
            options["allow_http"] = self.endpoint.startswith("http:")
        if address.region:
            config["region"] = address.region
        if address.anonymous:
            config["skip_signature"] = True
        if address.access_key_id:
            keys = {"access_key_id": address.access_key_id, "secret_access_key": address.secret_access_key}
            if address.session_token:
                config |= keys | {"session_token": address.session_token}
            elif os.environ.keys() & {"AWS_SESSION_TOKEN", "AWS_TOKEN"}:
                # That token belongs to other keys, and obstore would add it to these.
                provider = (keys | {"token": None, "expires_at": None}).copy
            else:
                config |= keys
        backoff = {
            "init_backoff": timedelta(seconds=FIRST_PAUSE),
            "max_backoff": timedelta(seconds=5),
            "base": 2,
        }
        retries = {"max_retries": RETRIES, "retry_timeout": timedelta(minutes=10), "backoff": backoff}
        try:
            return library.new_client(
                address.bucket,
                config=config,
                client_options=options,
                retry_config=retries,
                credential_provider=provider,
            )
        except Exception as error:
            reason = self._scrubbed(str(error))
        raise InvalidError(
            f"the settings for {address.url} cannot be used: {reason}; check the AWS_* variables"
        )


def _endpoint_from_environment() -> str | None:
    for name in _ENDPOINT_VARIABLES:
        if endpoint := os.environ.get(name):
            check_endpoint(endpoint, name)
            return endpoint
    return None
