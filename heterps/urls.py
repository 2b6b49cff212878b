"""The URLs of object stores, and pyarrow's file systems for them.

No error here quotes a URL, since any part of a malformed one may be a secret.
"""

import atexit
import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlencode

# A request fails once nothing has moved for this long, and is tried this often in all.
_CONNECT_SECONDS, _STALL_SECONDS, _ATTEMPTS = 10, 20, 6
_GCS_RETRY_SECONDS = 120

_BUCKET = re.compile(r"[\w.-]+")
_HOSTS = {"s3": _BUCKET, "gs": _BUCKET, "gcs": _BUCKET, "hdfs": re.compile(r"[\w.-]*(:\d+)?")}
_S3_OPTIONS = ("endpoint_override", "region", "scheme", "session_token", "tls_ca_file_path")
_PLAIN_OPTIONS = ("region", "scheme", "replication", "retry_limit_seconds")
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


@dataclass(frozen=True)
class Store:
    """A bucket or an HDFS cluster, and how to reach it. Credentials are not compared or shown."""

    scheme: str
    host: str
    endpoint: str = field(repr=False)
    login: tuple[str, ...] = field(repr=False, compare=False)
    """The user and the secret, as far as the URL has them."""
    options: tuple[tuple[str, str], ...] = field(repr=False, compare=False)

    @property
    def has_buckets(self) -> bool:
        return self.scheme != "hdfs"

    def url(self, path: str) -> str:
        """With the credentials."""
        login = ":".join(quote(text, safe="") for text in self.login)
        query = urlencode(self.options, quote_via=quote)
        place = f"{self.host}/{quote(path)}"
        return f"{self.scheme}://{login}{'@' * bool(login)}{place}{'?' * bool(query)}{query}"

    def filesystem(self) -> Any:
        """A forked child gets its own, since it must not use its parent's connections."""
        variables = frozenset(
            (name, os.environ[name]) for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))
        )
        return _connect(self, (self.login, self.options, variables, os.getpid()))

    def without_secrets(self, text: str) -> str:
        """A store, or a proxy before it, may quote the request that it refuses."""
        secrets = [*self.login, *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
        secrets += [value for name, value in self.options if name not in _PLAIN_OPTIONS]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
        return text


def parse_url(scheme: str, rest: str) -> tuple[Store, str]:
    """Returns the store and the path in it. `rest` follows the "://"."""
    if not (host_form := _HOSTS.get(scheme)):
        raise ValueError(
            f"heterps cannot reach {scheme}:// URLs; give a local path, or a URL that begins with "
            "s3://, gs:// or hdfs://"
        )
    login: tuple[str, ...] = ()
    first = re.split("[/?]", rest)[0]
    if first and not host_form.fullmatch(first) and rest.count("@") == 1:
        given, rest = rest.split("@")  # A secret may have a "/", a "+" or a "?".
        login = tuple(map(unquote, given.split(":", 1)))
    place, _, query = rest.partition("?")
    host, _, path = place.partition("/")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    is_half_login = scheme == "s3" and login and not (len(login) == 2 and all(login))
    # With a slip such as & for ?, or two URLs in one, a secret would be shown in the path.
    is_astray = re.search("://|(endpoint_override|session_token)=", path)
    if not host_form.fullmatch(host) or is_half_login or is_astray or not all(p[1] for p in pairs):
        raise ValueError(
            f"the {scheme}:// URL is malformed; write {scheme}://bucket/folder, with any "
            "user:secret@ before the bucket and any ?name=value&name=value at the end. "
            "Elsewhere, write %40 for @ and %3F for ?"
        )
    options = {name: unquote(value) for name, _, value in pairs}
    if scheme == "s3" and not options.keys() <= set(_S3_OPTIONS):
        raise ValueError(f"the s3:// URL has an unknown option; it takes {', '.join(_S3_OPTIONS)}")
    endpoint = options.get("endpoint_override", "")
    return Store(scheme, host, endpoint, login, tuple(options.items())), unquote(path)


def most_attempts() -> int:
    return int(os.environ.get("AWS_MAX_ATTEMPTS") or _ATTEMPTS)


@functools.cache
def _connect(store: Store, _identity: object) -> Any:
    from pyarrow import fs

    options = dict(store.options)
    if store.scheme != "s3":
        if store.has_buckets:
            options.setdefault("retry_limit_seconds", str(_GCS_RETRY_SECONDS))
        patient = Store(store.scheme, store.host, "", store.login, tuple(options.items()))
        return fs.FileSystem.from_uri(patient.url(""))[0]
    # A URL cannot give pyarrow's S3 its timeouts, so this does what `from_uri` would.
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        options.setdefault("endpoint_override", endpoint)
    if not (options.get("region") or options.get("endpoint_override")):
        options["region"] = fs.resolve_s3_region(store.host)
    return fs.S3FileSystem(
        **options,
        **dict(zip(("access_key", "secret_key"), store.login, strict=False)),
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_STALL_SECONDS,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=most_attempts()),
        background_writes=False,  # It would copy and queue without bound.
    )


def _s3_shutdown() -> Callable[[], object]:
    return getattr(sys.modules.get("pyarrow.fs"), "ensure_s3_finalized", lambda: None)


# pyarrow.fs shuts S3 down in an atexit handler, which would run before any that is older than its
# import. So it moves here, after those that may save. The hook of `threading` runs before them all.
if "pyarrow.fs" not in sys.modules and threading.main_thread().is_alive():
    _at_main_end = threading._register_atexit  # type: ignore[attr-defined]  # noqa: SLF001
    _at_main_end(lambda: atexit.unregister(_s3_shutdown()))
    atexit.register(lambda: _s3_shutdown()())
