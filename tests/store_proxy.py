"""A proxy on loopback before the tests' store. A test decides what becomes of each request."""

import contextlib
import http.client
import itertools
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    number: int
    method: str
    target: str
    headers: dict
    body: bytes
    port: int

    @property
    def is_commit(self):
        copies = "x-amz-copy-source" in self.headers
        return copies and self.target.endswith("/manifest.json")

    def send(self):
        """Returns the store's status, headers and body, or None if it is down."""
        with (
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as store,
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            store.request(self.method, self.target, self.body or None, self.headers)
            answer = store.getresponse()
            return answer.status, dict(answer.getheaders()), answer.read()
        return None


def refusal(status, code, message=""):
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        proxy = self.server
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers and not body.endswith(b"\r\n0\r\n\r\n"):
            body += (line := self.rfile.readline()) + self.rfile.read(int(line, 16) + 2)
        request = Request(next(proxy.numbers), self.command, self.path, headers, body, proxy.store)
        proxy.requests.append(request)
        try:
            answer = proxy.answer(request)
        except BaseException as error:
            proxy.failures.append(error)
            answer = None
        if answer is None:
            self.close_connection = True
            return
        status, headers, body = answer
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
            self.close_connection = len(body) < int(headers.get("Content-Length", 0))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    """Each has a port of its own, so heterps takes it for another store, and shares no lock."""

    request_queue_size = 64

    def __init__(self, bucket):
        super().__init__(("127.0.0.1", 0), _Handler)
        self._bucket, self.store, self.failures = bucket, bucket.server.port, []
        self.serve()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def url(self, name):
        return self._bucket.url(name, port=self.server_port)

    def serve(self, answer=Request.send):
        """Numbers requests from 0 again. If `answer(request)` is None, the connection is cut."""
        self.answer, self.numbers, self.requests = answer, itertools.count(), []

    def serve_at(self, number, answer, times=1):
        """The other requests go through."""
        chosen = range(number, number + times)
        self.serve(lambda request: (answer if request.number in chosen else Request.send)(request))

    def handle_error(self, *_):
        """A client may be gone before its answer."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        if self.failures:
            raise self.failures[0]
