"""The server's HTTP stack with nothing behind it. It reads a request, and sends the same reply.

Run as a program, it takes the reply from its input and the length of its JSON as its argument.
"""

import asyncio
import sys

from aiohttp import web

from heterps.serving import listener
from heterps.serving.protocol import JSON_LENGTH


async def _serve(body: bytes, json_length: str) -> None:
    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        await request.content.read()
        return await listener.send(request, {JSON_LENGTH: json_length}, body)

    bound = listener.bind("127.0.0.1", 0)
    await listener.listen(handle, bound)
    print(f"Listening on http://127.0.0.1:{bound.getsockname()[1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    listener.run(_serve(sys.stdin.buffer.read(), sys.argv[1]))
