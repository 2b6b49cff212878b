"""A client's connections, and its retries."""

import http.client
import json
import os
import random
import secrets
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from heterps.errors import RequestError, ServerError
from heterps.serving.protocol import JSON_LENGTH

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0

_OF_A_PROXY = (502, 504)
_PASSING = (408, 503, *_OF_A_PROXY)
_CALLERS_FAULT = (400, 404, 413)


def _tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"ca_file={ca_file!r} must hold a certificate in PEM ({error})") from None


class Line:
    """One connection, used by one call at a time. To the server it is one writer."""

    def __init__(self, connection: http.client.HTTPConnection) -> None:
        self.connection, self.writer, self.sequence = connection, secrets.token_hex(16), 0


class Lines:
    def __init__(self, url: str, token: str | None, ca_file: str | os.PathLike[str] | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
            if parts.scheme not in ("http", "https") or not self._host or parts.username:
                raise ValueError
        except ValueError:
            raise ValueError(f"url={url!r} must be such as 'http://127.0.0.1:8000'") from None
        if ca_file is not None and parts.scheme != "https":
            raise ValueError(f"ca_file is for TLS, and url={url!r} has none; use https://")
        self._tls = _tls_context(ca_file) if parts.scheme == "https" else None
        self._url, self._prefix = url, parts.path.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._idle: list[Line] = []
        self._process = os.getpid()

    @contextmanager
    def borrowed(self) -> Iterator[Line]:
        if self._process != os.getpid():  # The parent still uses those sockets and names.
            self._idle, self._process = [], os.getpid()
        try:
            line = self._idle.pop()
        except IndexError:
            line = Line(
                http.client.HTTPSConnection(self._host, self._port or 443, context=self._tls)
                if self._tls
                else http.client.HTTPConnection(self._host, self._port or 80)
            )
        try:
            yield line
        finally:
            self._idle.append(line)

    def close(self) -> None:
        for line in self._idle.copy():
            line.connection.close()

    def exchange(
        self,
        line: Line,
        path: str,
        parts: Sequence[Any] | None,
        expected: str,
        timeout: float,
        retries: int,
    ) -> tuple[dict[str, Any], memoryview]:
        """Posts JSON and tensors, or with no `parts` gets. Returns the JSON, and what follows.

        A reply whose JSON lacks the `expected` member is from some other server.
        """
        headers, body, attempt, is_unsure = dict(self._headers), None, 0, False
        if parts is not None:
            headers[JSON_LENGTH], body = str(len(parts[0])), b"".join(parts)
        while True:
            was_open = line.connection.sock is not None
            try:
                return self._parsed(
                    *self._once(line.connection, path, body, headers, timeout), expected
                )
            except ssl.SSLCertVerificationError as error:
                remedy = "give its certificate as ca_file, and use a name that it was made for"
                problem = f"{self._url} is not trusted ({error}); {remedy}"
                raise ServerError(None, problem) from error
            except (OSError, http.client.HTTPException) as error:
                is_unsure = True
                if was_open and not isinstance(error, TimeoutError):
                    continue  # The server has closed it while it was idle.
                if attempt == retries:
                    raise ServerError(
                        None,
                        f"{self._url} gave no reply to {path} in {attempt + 1} attempts with "
                        f"timeout={timeout:g} ({error!r}); check that the server runs there",
                    ) from error
            except ServerError as error:
                if error.status not in _PASSING:
                    raise
                is_unsure |= error.status in _OF_A_PROXY
                if attempt == retries and is_unsure and body is not None:
                    raise ServerError(
                        None, f"an attempt had no reply, and then: {error}"
                    ) from error
                if attempt == retries:
                    raise
            time.sleep(min(_FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE) * _jitter(0.5, 1))
            attempt += 1

    def _once(
        self,
        connection: http.client.HTTPConnection,
        path: str,
        body: bytes | None,
        headers: dict[str, str],
        timeout: float,
    ) -> tuple[http.client.HTTPResponse, bytes]:
        try:
            connection.timeout = timeout
            if connection.sock is not None:
                connection.sock.settimeout(timeout)
            connection.request(
                "GET" if body is None else "POST", self._prefix + path, body, headers
            )
            with connection.getresponse() as response:
                return response, response.read()
        except BaseException:
            connection.close()  # Else the next call could be given this one's reply.
            raise

    def _parsed(
        self, response: http.client.HTTPResponse, data: bytes, expected: str
    ) -> tuple[dict[str, Any], memoryview]:
        try:
            end = int(response.getheader(JSON_LENGTH, len(data)))
            fields = dict(json.loads(data[:end]))
        except (ValueError, TypeError):
            fields = {}
        if response.status == 200 and expected in fields:
            return fields, memoryview(data)[end:]
        kind = RequestError if response.status in _CALLERS_FAULT else ServerError
        foreign = f"{self._url} answered {response.status}, {data[:80]!r}; check the url"
        raise kind(response.status, str(fields.get("error", foreign)))


# Apart from the generator that a training script has seeded.
_jitter = random.SystemRandom().uniform
