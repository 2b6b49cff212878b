"""Manifests, safetensors headers and trees, with checksums that fit whatever has been changed.

An input takes the place of one file of the stored checkpoints. Its first line names the file, its
second is the file's JSON, and the rest is the tensors' bytes.
"""

import contextlib
import functools
import json
import shutil
import tempfile
from pathlib import Path

import fuzzing
import safetensors
import torch
import xxhash
from json_mutation import mutate_second_line

import heterps
from heterps import CheckpointError, TableConfig, rules
from heterps.checkpoint import tensors
from heterps.checkpoint.load import load_incrementally
from heterps.checkpoint.manifest import NAME, read_manifest
from heterps.checkpoint.reader import open_checkpoint
from heterps.checkpoint.tools import summary
from heterps.checkpoint.tools.chain import open_all
from heterps.checkpoint.tools.verify import problems_of
from heterps.serving.catalog import Catalog
from heterps.serving.idempotency_log import read_idempotency_log

STORED = Path(__file__).parents[1] / "checkpoint" / "stored" / "v1"
TABLES = [
    TableConfig("half", 2, rule=rules.Adam(), dtype=torch.bfloat16),
    TableConfig("policed", 2, admit_after=2, max_rows=6, ttl_steps=9, eviction="lfu"),
    TableConfig("ctr", 1, rule=rules.Ctr(optimizer="adam", embedx_threshold=2), pooling="cvm"),
]
WORDS = [
    *("full", "delta", "rows", "waiting", "removed", "waiting_removed", "float16", "float32"),
    *("half", "policed", "SGD", "Adam", "Ctr", "adagrad", "cvm", "lr", "name", "step", "params"),
    *("keys", "vector", "usage", "changed", "BOOL", "U8", "I32", "I64", "F32", "F64", "BF16"),
    *("dict", "counter", "set", "tuple", "tensor", "array", "scalar", "float", "bytes", "nan"),
    *("dense.safetensors", "table0-rank0-0-rows.safetensors", "dense.top.bias", "Normal(std=1)"),
]
ROWS_FILES = ("table0-rank0-0-rows", "table1-rank0-1-waiting", "table2-rank0-0-rows")
FILES = [
    *(f"{name}/{NAME}" for name in ("base", "delta1", "full", "imported")),
    *(f"full/{name}.safetensors" for name in ("dense", "optimizer", "extra-rank0", *ROWS_FILES)),
    "delta1/table0-rank0-1-removed.safetensors",
    "served/receipts.safetensors",
]


def path_of(root, file):
    checkpoint, name = file.split("/")
    parts = "" if name == NAME else next((STORED / checkpoint).glob("parts-*")).name
    return root / checkpoint / parts / name


def as_input(file):
    data = path_of(STORED, file).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    text, rest = (data, b"") if file.endswith(NAME) else (data[8:end], data[end:])
    text = json.dumps(json.loads(text), separators=(",", ":"))
    return f"{file}\n{text}\n".encode() + rest


SEEDS = list(map(as_input, FILES))
mutate = functools.partial(mutate_second_line, words=WORDS)


def signed(text):
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
        (fields := json.loads(text)).pop("checksum", None)
        plain = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
        return json.dumps(fields | {"checksum": xxhash.xxh3_128_hexdigest(plain)}).encode()
    return text


def forged(file, content):
    """The bytes of the file, and of its manifest."""
    text, has_tensors, rest = content.partition(b"\n")
    if file.endswith(NAME):
        return {file: signed(text)}
    text += b" " * (-len(text) % 8)
    data = len(text).to_bytes(8, "little") + text + rest if has_tensors else content
    checkpoint, name = file.split("/")
    manifest = json.loads(
        (STORED / checkpoint / NAME).read_text(),
        object_hook=lambda entry: (
            entry | {"bytes": len(data), "checksum": xxhash.xxh3_128_hexdigest(data)}
            if entry.get("name") == name
            else entry
        ),
    )
    return {file: data, f"{checkpoint}/{NAME}": signed(json.dumps(manifest))}


def check_against_the_library(data):
    """Returns whether it is a safetensors file."""
    try:
        ours, _ = tensors.parse(memoryview(bytearray(data)))
    except ValueError:
        return False
    with contextlib.suppress(safetensors.SafetensorError):  # Its JSON is stricter than Python's.
        for name, theirs in safetensors.deserialize(data):
            assert list(ours[name].shape) == theirs["shape"]
            assert bytes(ours[name].view(-1).view(torch.uint8).numpy()) == bytes(theirs["data"])
    assert sum(tensor.nbytes for tensor in ours.values()) <= len(data)
    return True


class Target:
    """Works in a folder of its own. `outcomes` are those that it has seen."""

    def __init__(self, folder):
        self.root, self.outcomes = Path(shutil.copytree(STORED, Path(folder) / "v1")), set()
        self._start()

    def _start(self):
        emb = heterps.EmbeddingBagCollection(TABLES, device="cpu")
        self.model = torch.nn.ModuleDict({"emb": emb, "top": torch.nn.Linear(8, 1)})
        self.optimizer = heterps.Optimizer(self.model, torch.optim.Adam(self.model.parameters()))
        heterps.load(STORED / "base", self.model, self.optimizer)
        self.before = self._state()

    def _state(self):
        state = {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}
        return repr((state, self.optimizer.state_dict()))

    def check(self, data):
        file, _, content = data.partition(b"\n")
        file = next(
            (known for known in FILES if known.encode() == file), FILES[len(file) % len(FILES)]
        )
        files = forged(file, content)
        try:
            for name, content in files.items():
                path_of(self.root, name).write_bytes(content)
            self.outcomes.add(self._read(self.root / file.partition("/")[0], file, files[file]))
        finally:
            for name in files:
                shutil.copyfile(path_of(STORED, name), path_of(self.root, name))

    def _takes(self, read):
        try:
            read()
        except CheckpointError as error:
            message = str(error)
        else:
            return True
        assert str(self.root) in message
        return False

    def _read(self, path, file, data):
        if not self._takes(lambda: read_manifest(path)):
            return "no manifest"
        is_broken = not file.endswith(NAME) and not check_against_the_library(data)
        if is_broken and len(data) % 16:  # The rest costs far more, so only some go on.
            return "no tensors"
        problems = problems_of([STORED / "base", path] if path.name == "delta1" else [path])
        assert all(str(self.root) in problem for problem in problems)
        if file.endswith(NAME):
            self._takes(lambda: describe(path))
        if not problems:
            is_served = self._takes(lambda: serve(path, writable=len(data) % 2 == 0))
            if path.name in ("imported", "served"):  # They are of other models.
                return "loaded" if is_served else "refused"
        try:
            if not self._takes(lambda: heterps.load(path, self.model, self.optimizer)):
                assert self._state() == self.before
                return "refused"
        except heterps.StateError as error:
            # It is for what a load takes on trust, and what only torch can judge.
            if not problems and "dense state" not in str(error):
                raise
            outcome = "broken off"
        else:
            outcome = "loaded"
        self._start()
        return outcome


def describe(path):
    with open_all([path]) as (checkpoint,):
        summary.summary_text(summary.summarize(checkpoint.manifest))


def serve(path, writable):
    with open_checkpoint(path) as checkpoint:
        read_idempotency_log(checkpoint)
        catalog = Catalog(checkpoint, "all", writable)
        if checkpoint.manifest.kind == "full":
            comm = heterps.HeterComm(catalog.tables.values(), device="cpu")
            load_incrementally(
                catalog.as_held(checkpoint), comm, contextlib.nullcontext, in_use=False
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fuzzing.fuzz(Target(folder).check, SEEDS, mutate)
