"""What the server offers, apart from how HTTP and gRPC carry it."""

import asyncio
import functools
import hmac
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

from heterps import __version__
from heterps.errors import ServerError
from heterps.serving.checkpoint_manager import CheckpointManager
from heterps.serving.metrics import Metrics
from heterps.serving.protocol import TOP_K, TensorSpec
from heterps.serving.requests import (
    Reply,
    Request,
    check_lookup,
    check_write,
    other_version,
)
from heterps.serving.scheduler import Scheduler
from heterps.serving.scoring import check_scoring, outputs_of
from heterps.serving.searching import check_search
from heterps.serving.settings import Settings
from heterps.serving.tables import Tables

_log = logging.getLogger(__name__)


def _shared(future: Future[Any]) -> "asyncio.Future[Any]":
    """Others may wait for it too, so a caller that is cancelled leaves it running."""
    return asyncio.shield(asyncio.wrap_future(future))


class Reservation:
    """A request's place in the queue, and the memory that it may take."""

    __slots__ = ("_bytes", "_service")

    def __init__(self, service: "Service") -> None:
        self._service, self._bytes = service, 0

    def add_bytes(self, size: int) -> None:
        """A request that is alone may pass the limit, since its own size has one."""
        service = self._service
        total = service.pending_bytes + size
        if (
            total > service.limits.pending_bytes
            and size > 0
            and service.pending_bytes > self._bytes
        ):
            raise ServerError(
                503,
                f"the requests in progress have reached {service.limits.pending_bytes:,} bytes; "
                "try again, or raise --max-pending",
            )
        self._bytes += size
        service.pending_bytes = total

    def __enter__(self) -> Self:
        self._service.pending += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._service.pending -= 1
        self._service.pending_bytes -= self._bytes


class Service:
    """It is used on the event loop alone."""

    def __init__(self, settings: Settings, token: str | None, tables: Tables) -> None:
        self._settings, self._tables, self.limits = settings, tables, settings.limits
        self.token, self.metrics = token and token.encode(), Metrics(tables)
        self.manager = (
            CheckpointManager(settings, tables, self.metrics) if settings.writable else None
        )
        self.pending = self.pending_bytes = 0
        self._other_models = settings.all_tables_model, settings.predict_model
        self._counted_version, self._has_logged_failure, self._is_drained = "", False, False
        self.metrics.show("ready", "Whether requests are taken", lambda: self.is_ready)
        self.metrics.show("pending_requests", "In progress", lambda: self.pending)
        self.metrics.show("pending_bytes", "Their bodies and replies", lambda: self.pending_bytes)
        self.scheduler = Scheduler(
            tables,
            self.metrics,
            self._tick if self.manager or not tables.ranks.is_alone else None,
            self.manager.synced if self.manager else lambda _: None,
        )

    def _tick(self) -> None:
        tables = self._tables
        if tables.ranks.failure is not None:
            if not self._has_logged_failure:
                _log.error("%s", self.scheduler.problem())
            self._has_logged_failure = True
            return
        if not tables.ranks.is_alone:
            tables.heartbeat()
        if self.manager is not None and tables.is_loaded:
            if tables.version != self._counted_version:
                tables.count_rows()
                self._counted_version = tables.version
            self.manager.tick()

    # Who is let in.

    def _problem(self) -> str | None:
        if self._tables.stopping.is_set():
            return "the server is stopping; try again"
        return self.scheduler.problem()

    @property
    def is_ready(self) -> bool:
        return self._problem() is None

    def _require_ready(self) -> None:
        if problem := self._problem():
            raise ServerError(503, problem)

    def authorize(self, header: str | None) -> None:
        if self.token:
            scheme, _, given = (header or "").encode(errors="replace").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self.token):
                raise ServerError(
                    401, "the token is missing or wrong; send `Authorization: Bearer <token>`"
                )

    def admit(self) -> Reservation:
        self._require_ready()
        if self.pending >= self.limits.queue:
            raise ServerError(
                503,
                f"{self.pending:,} requests are in progress, which is the limit; try again, or "
                "raise --max-queue",
            )
        return Reservation(self)

    def record(self, protocol: str, operation: str, model: str, status: int, began: float) -> None:
        """Only known names become labels, so that clients cannot add series without end."""
        rows = self._tables.rows
        if not (model in rows or model in self._other_models or model.removesuffix(TOP_K) in rows):
            model = ""
        self.metrics.add_request((protocol, operation, model, status), time.perf_counter() - began)

    # What is served.

    def describe_server(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration"]
        return {"name": "heterps", "version": __version__, "extensions": extensions}

    def describe_tables(self) -> dict[str, Any]:
        catalog = self._tables.catalog if self._tables.is_loaded else None
        widths = catalog.widths if catalog else {}
        scores = catalog and self._tables.model.scorer
        return {
            "tables": [{"name": name, "dim": width} for name, width in widths.items()],
            "layout": catalog and catalog.layout,
            "all_tables_model": self._settings.all_tables_model,
            "predict_model": self._settings.predict_model if scores else None,
            "writable": self._settings.writable,
        }

    def signature(
        self, model: str, version: str
    ) -> tuple[str, Sequence[TensorSpec], Sequence[TensorSpec]]:
        """The version that is served, and the model's inputs and outputs."""
        self._require_ready()
        if version not in ("", served := self._tables.version):
            raise other_version(version, served)
        if self._is_scored(model):
            scorer = self._tables.model.required_scorer()
            return served, scorer.inputs, scorer.outputs
        return served, *self._tables.catalog.signature(model)

    def _is_scored(self, model: str) -> bool:
        return model == self._settings.predict_model and model not in self._tables.catalog.tables

    async def infer(self, request: Request, reservation: Reservation) -> Reply:
        """The outputs share their memory with a whole batch, so drop them before any long wait.

        The job stays queued if the caller is cancelled.
        """
        while self._is_scored(request.model):
            scoring = check_scoring(request, self._tables.model, self.limits)
            reservation.add_bytes(scoring.bytes)
            if version := await self.scheduler.submit(scoring):
                return Reply(version, *outputs_of(scoring, request, self.limits))
            reservation.add_bytes(-scoring.bytes)
        while True:
            catalog = self._tables.catalog
            read = (
                check_search(request, table, catalog, self._tables, self.limits)
                if (table := catalog.searched_by(request.model, request.inputs))
                else check_lookup(request, catalog, self.limits)
            )
            reservation.add_bytes(read.bytes)
            if version := await self.scheduler.submit(read):
                return Reply(version, read.outputs(), read.shapes)
            reservation.add_bytes(-read.bytes)

    def require_writable(self) -> CheckpointManager:
        if self.manager is None:
            raise ServerError(403, "this server only reads; start it with --writable")
        return self.manager

    async def write(self, operation: str, request: Request, reservation: Reservation) -> Reply:
        manager = self.require_writable()
        write = check_write(operation, request, self._tables.catalog, self.limits)
        reservation.add_bytes(write.bytes)
        while True:
            if self._is_drained:  # It would come after the last save.
                self._require_ready()
            outcome = await self.scheduler.submit(functools.partial(manager.write, write))
            if isinstance(outcome, str):
                shapes = {name: tensor.shape for name, tensor in write.outputs.items()}
                return Reply(outcome, write.outputs, shapes)
            await _shared(outcome)

    async def save(self, always: bool = True) -> str:
        """Returns the checkpoint's version, once that is committed."""
        save = functools.partial(self.require_writable().save, always)
        outcome: str | Exception = await _shared(await self.scheduler.submit(save))
        if isinstance(outcome, Exception):
            raise ServerError(*self.scheduler.status_of(outcome))
        return outcome

    async def drain(self) -> None:
        deadline = time.monotonic() + self.limits.seconds
        while self.pending and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._is_drained = True
