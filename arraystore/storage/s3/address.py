"""Naming a store in a bucket, and the settings that reach it."""

import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields

from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import InvalidError

SCHEME = "s3://"
SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_TOKEN")

_SIGNING_VARIABLES = (*SECRET_VARIABLES, "AWS_REGION", "AWS_DEFAULT_REGION")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True, repr=False)
class S3:
    """A store in a bucket. Use it wherever a store's path is taken.

    The text "s3://bucket/prefix" is the same as `S3("s3://bucket/prefix")`. A setting that is left out comes
    from the AWS_* environment variables of the process that uses the store.

    Parameters
    ----------
    url
        "s3://bucket/prefix".
    endpoint
        The server, such as "http://127.0.0.1:9000", if it is not Amazon's.
    region
        The bucket's region.
    access_key_id, secret_access_key, session_token
        Credentials. Those given here travel in the pickles of handles, so that workers can use them.
    anonymous
        Send no credentials and look for none, as for a public bucket.
    """

    url: str
    _: KW_ONLY
    endpoint: str | None = None
    region: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = None
    session_token: str | None = None
    anonymous: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", _checked_url(self.url))
        for field in fields(self)[1:-1]:
            value = getattr(self, field.name)
            if value is not None and (not isinstance(value, str) or not value or _CONTROL.search(value)):
                raise InvalidError(f"{field.name} must be one line of text, or None")
        if self.endpoint is not None:
            check_endpoint(self.endpoint, "endpoint")
        if (self.access_key_id is None) != (self.secret_access_key is None):
            raise InvalidError("access_key_id and secret_access_key go together; give both or neither")
        if self.session_token and not self.access_key_id:
            raise InvalidError("session_token needs access_key_id and secret_access_key")
        if check_flag(self.anonymous, "anonymous") and self.access_key_id:
            raise InvalidError("anonymous=True sends no credentials; leave out the keys, or anonymous")

    @property
    def bucket(self) -> str:
        """The bucket's name, from the URL."""
        return self.url.removeprefix(SCHEME).partition("/")[0]

    @property
    def prefix(self) -> str:
        """The rest of the URL, which is empty for a store at the bucket's root."""
        return self.url.removeprefix(SCHEME).partition("/")[2]

    def __str__(self) -> str:
        return self.url

    def __repr__(self) -> str:
        shown = [
            f"{name}={value!r}"
            for name in ("endpoint", "region", "anonymous")
            if (value := getattr(self, name))
        ]
        hidden = ["access_key_id=...", "secret_access_key=..."] if self.access_key_id else []
        return f"S3({', '.join([repr(self.url), *shown, *hidden])})"


def is_s3(location: object) -> bool:
    """Whether a location, as a user gave it, names a store in a bucket."""
    return isinstance(location, S3) or (
        isinstance(location, str) and location[: len(SCHEME)].lower() == SCHEME
    )


def check_variables(variables: Iterable[tuple[str, str]]) -> None:
    """obstore panics on a value that cannot go in a header."""
    for name, value in sorted(variables):
        if name in _SIGNING_VARIABLES and _CONTROL.search(value):
            raise InvalidError(
                f"{name} holds a line ending or another control character, as from a file saved on Windows; "
                "set it again without"
            )


def check_endpoint(endpoint: str, source: str) -> None:
    from urllib.parse import urlsplit  # slow to import, and no local store needs it

    # The value is not quoted back, as it may hold a password.
    try:
        parts = urlsplit(endpoint)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or re.search(r"[^!-~]|[@?#]", endpoint):
        raise InvalidError(f"{source} must look like https://host or http://host:port, with no user or query")


def _checked_url(url: object) -> str:
    if not isinstance(url, str) or not is_s3(url):
        raise InvalidError("the URL of a store in a bucket must be text like s3://bucket/prefix")
    bucket, _, prefix = url[len(SCHEME) :].rstrip("/").partition("/")
    if not _BUCKET.fullmatch(bucket) or "?" in prefix:  # not quoted back either
        raise InvalidError(
            "an S3 URL holds only a bucket and a prefix, as in s3://bucket/prefix; "
            "give keys and endpoint through arraystore.S3(...) or the AWS_* variables"
        )
    if prefix and (_CONTROL.search(prefix) or {"", ".", ".."} & set(prefix.split("/"))):
        raise InvalidError(f"the prefix {prefix!r} has a control character, or a part that is empty, . or ..")
    return f"{SCHEME}{bucket}/{prefix}".rstrip("/")
