"""The server's life: listening, loading, serving, and stopping."""

import asyncio
import contextlib
import gc
import logging
import signal
import threading
from collections.abc import Callable

from heterps.backend.operands import torch_name
from heterps.comm.job.communicator import Communicator
from heterps.errors import PeerError, ServerError, StateError
from heterps.serving import listener
from heterps.serving.http_frontend import HttpFrontend
from heterps.serving.service import Service
from heterps.serving.settings import Access, Settings
from heterps.serving.tables import Tables
from heterps.serving.watcher import Watcher

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_SAVE_AGAIN_SECONDS = 5.0


def _stop_signals() -> list[signal.Signals]:
    """Under nohup, SIGHUP stays ignored."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([] if is_ignored else [signal.SIGHUP])]


def serve(settings: Settings, communicator: Communicator, say: Callable[[str], None]) -> None:
    """All ranks call it, and it returns after a signal to any. Rank 0 alone raises its errors."""
    tables = Tables(settings, communicator)
    if not tables.ranks.is_leader:
        for number in _stop_signals():
            signal.signal(number, lambda *_: tables.stopping.set())
        return tables.ranks.run_commands()
    gc.freeze()  # No request waits while the collector goes through torch's modules.
    try:
        listener.run(_Server(settings, tables, say).run())
    finally:
        gc.unfreeze()  # Else Triton would report its frozen objects as leaks when Python ends.
        if tables.ranks.failure is None:
            tables.ranks.release_followers()


class _Server:
    def __init__(self, settings: Settings, tables: Tables, say: Callable[[str], None]) -> None:
        self._settings, self._tables, self._say = settings, tables, say
        self._access, self._signals = Access.of(settings), 0
        self._failure: BaseException | None = None

    def _on_signal(self) -> None:
        self._signals += 1
        self._tables.stopping.set()

    async def run(self) -> None:
        settings, tables = self._settings, self._tables
        for number in _stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        async with contextlib.AsyncExitStack() as stack:
            service = Service(settings, self._access.token, tables)
            if (manager := service.manager) is not None:
                stack.callback(manager.close)
            stack.callback(service.scheduler.close)
            await self._listen(stack, service)
            loader = threading.Thread(target=self._load, args=(service,), name="heterps-loader")
            loader.start()
            stack.push_async_callback(asyncio.to_thread, loader.join)
            stack.callback(tables.stopping.set)
            while not tables.stopping.is_set():
                if self._failure is not None:
                    raise self._failure
                await asyncio.sleep(_POLL_SECONDS)
            _log.info("stopping, with %d requests in progress", service.pending)
            await service.drain()
            if manager is not None and tables.is_loaded and not tables.ranks.failure:
                await self._save(service)
            if tables.ranks.failure is not None:
                lost = f"; {manager.describe_unsaved()}" if manager and tables.writes else ""
                raise PeerError(f"{service.scheduler.problem()}{lost}")

    async def _listen(self, stack: contextlib.AsyncExitStack, service: Service) -> None:
        """Before the load, so that a liveness probe is answered during it."""
        settings, access = self._settings, self._access
        try:
            bound = listener.bind(access.address, settings.port)
        except OSError as error:
            raise ValueError(
                f"cannot listen on {access.at(settings.port)} ({error.strerror}); give another "
                "--port or --host"
            ) from None
        runner = await listener.listen(HttpFrontend(service).handle, bound, access.tls)
        stack.push_async_callback(runner.cleanup)
        places = [f"{'https' if access.tls else 'http'}://{access.at(bound.getsockname()[1])}"]
        if settings.grpc_port is not None:
            from heterps.serving.grpc_frontend import GrpcFrontend  # gRPC takes long to load.

            server, port = await GrpcFrontend(service).listen(settings, access)
            stack.push_async_callback(server.stop, 1.0)
            places.append(f"for gRPC on {access.at(port)}")
        self._say(f"Listening on {', and '.join(places)}")

    def _load(self, service: Service) -> None:
        settings, tables, watcher = self._settings, self._tables, None
        tables.ranks.use_device()
        try:
            if settings.watch is not None:
                watcher = Watcher(settings.watch, settings.checkpoints, tables, service.metrics)
                watcher.load()
            elif service.manager is not None:
                service.manager.load()
            else:
                with tables.ranks.lock:
                    tables.replace(settings.checkpoints)
            device = tables.ranks.communicator.device
            if settings.dtype is not None:
                _log.info("holding the rows as %s", torch_name(settings.dtype))
            self._say(
                f"Serving version {tables.version} on {device}: {sum(tables.rows.values()):,} rows"
            )
            if watcher is not None:
                watcher.watch()
        except BaseException as error:
            self._failure = error

    async def _save(self, service: Service) -> None:
        """Until it is saved, the folder does not load, so only another signal ends the attempts."""
        while self._tables.ranks.failure is None:
            try:
                await service.save(always=False)
                return
            except ServerError as error:
                problem, signals = str(error), self._signals
            _log.error("the save will be tried again; signal once more to exit without it")
            for _ in range(round(_SAVE_AGAIN_SECONDS / _POLL_SECONDS)):
                await asyncio.sleep(_POLL_SECONDS)
                if self._signals > signals:
                    raise StateError(f"{service.require_writable().describe_unsaved()}: {problem}")
