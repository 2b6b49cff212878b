"""What an operator chooses, and the checks that come before the server starts."""

import ipaddress
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from heterps.paths import AnyPath, StorePath
from heterps.serving.protocol import TOKEN_VARIABLE, checked_token, token_from_environment
from heterps.table.checks import real_number
from heterps.table.quantize import RowDtype
from heterps.table.storage import Storage

if TYPE_CHECKING:
    from heterps.serving.scorer import ScorerFactory


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 2**26
    keys: int = 2**20
    """Of one request. It bounds the bags too."""
    reply_bytes: int = 2**27
    queue: int = 1024
    """Requests that are being read, waiting, or being answered."""
    pending_bytes: int = 2**30
    """Of all their bodies and replies."""
    seconds: float = 30.0
    """For a body to arrive, a search to begin, a reply to be taken, and a rank to answer."""
    search: int | None = None
    """Of one search: its queries, times the table's rows, times their width. None is by device."""


@dataclass(frozen=True)
class Settings:
    checkpoints: list[AnyPath]
    """A checkpoint, and its deltas in order."""
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    all_tables_model: str = "all_tables"
    """The name of the model over all tables."""
    predict_model: str = "predict"
    """The name of the model that scores."""
    trained_scorer: "ScorerFactory | None" = None
    """It makes the scorer of a checkpoint that `heterps train` has saved."""
    watch: AnyPath | None = None
    writable: bool = False
    out: AnyPath | None = None
    save_seconds: float | None = None
    wal: bool = True
    """Whether a write is in the write-ahead log before it is answered."""
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    storage: Storage | None = None
    dtype: RowDtype | None = None
    """How rows are held, if not as they were saved."""
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        if self.writable and self.watch:
            raise ValueError(
                "--watch would overwrite what --writable takes; give one, or run two servers"
            )
        if self.writable and self.dtype is not None:
            raise ValueError(
                "--writable would save the rows of --dtype over the exact ones; give one, or run "
                "a second server with --dtype and --watch"
            )
        if not self.writable and (self.out or self.save_seconds):
            raise ValueError("--out and --save-seconds are for a server with --writable; add that")
        if not self.writable and not self.wal:
            raise ValueError("--no-wal is for a server with --writable; add that")
        if self.writable and len(self.checkpoints) > 1 and not self.out:
            raise ValueError("a save would replace the base of these deltas; give --out DIR")
        if self.writable and self.wal and isinstance(self.folder, StorePath):
            raise ValueError(
                f"{self.folder} is in a store, where a write-ahead log can be neither synced nor "
                "locked; give --out a local folder, or give --no-wal"
            )
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("TLS needs both --tls-cert and --tls-key; give both, or neither")
        if self.save_seconds is not None:
            real_number("--save-seconds", self.save_seconds, 0.001)
        if not self.all_tables_model:
            raise ValueError("--all-tables-model is empty; give a name")
        if self.predict_model in ("", self.all_tables_model):
            raise ValueError("--predict-model is empty, or is --all-tables-model; give a name")

    @property
    def folder(self) -> AnyPath:
        """Where a writable server saves."""
        return self.out or self.checkpoints[0]


class Access(NamedTuple):
    """Where the server listens, and whom it lets in."""

    address: str
    token: str | None
    tls: ssl.SSLContext | None

    @staticmethod
    def of(settings: Settings) -> "Access":
        address, token = _address(settings.host), token_from_environment()
        if (file := settings.token_file) is not None:
            token = checked_token(f"--token-file {file}", file.read_text("utf-8-sig", "replace"))
        if settings.writable and token is None and not ipaddress.ip_address(address).is_loopback:
            raise ValueError(
                f"--writable on --host {settings.host!r} would let anyone who can reach it change "
                f"the tables; set ${TOKEN_VARIABLE}, or give --token-file"
            )
        return Access(address, token, _tls(settings))

    def at(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"


def _address(host: str) -> str:
    """Of a name's addresses, one of IPv4 if it has any."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"--host {host!r} is no address of this machine ({error}); use 127.0.0.1, or "
            "0.0.0.0 for all"
        ) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise ValueError(
            f"--tls-cert {settings.tls_cert} and --tls-key {settings.tls_key} cannot be used "
            f"({error}); give a certificate and its key, in PEM and with no password"
        ) from None
    return context
