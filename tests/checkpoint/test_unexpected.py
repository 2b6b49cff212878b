"""Files that match their checksums, but that this heterps did not write."""

import json
import struct

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash
from checkpoint_helpers import Training, assert_alike, plain_tables, push, refused
from helpers import assert_same_bits

import heterps
from heterps.checkpoint import tensors, tree
from heterps.checkpoint.reader import open_checkpoint
from heterps.checkpoint.tools.verify import problems_of
from heterps.serving.catalog import Catalog
from heterps.serving.idempotency_log import read_idempotency_log


def edit_manifest(path, change):
    """By the documented checksum."""
    fields = json.loads((file := path / "manifest.json").read_text())
    del fields["checksum"]
    change(fields)
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    file.write_text(json.dumps(fields | {"checksum": xxhash.xxh3_128_hexdigest(text.encode())}))
    return file


def replace_file(path, entry_in, change):
    def rewrite(fields):
        entry = entry_in(fields)
        files.append(file := path / f"parts-{fields['id']}" / entry["name"])
        file.write_bytes(data := change(file.read_bytes()))
        entry.update(bytes=len(data), checksum=xxhash.xxh3_128_hexdigest(data))

    files = []
    edit_manifest(path, rewrite)
    return files[0]


def table(fields):
    return fields["tables"][0]


def shard(fields):
    return table(fields)["shards"][0]


def in_manifest(place, **changes):
    return lambda path: edit_manifest(path, lambda fields: place(fields).update(changes))


def with_column(name):
    def add(data):
        columns = safetensors.torch.load(data)
        return safetensors.torch.save(columns | {name: torch.ones(len(columns["keys"]), 3)})

    return lambda path: replace_file(path, lambda record: shard(record)["parts"][0]["file"], add)


def with_value(name, change):
    def rewrite(data):
        value = change(tree.unpack(memoryview(bytearray(data)), torch.clone))
        return b"".join(tree.Packed(name, value).pieces())

    return lambda path: replace_file(path, lambda fields: fields[name], rewrite)


def with_extra(text):
    data = b"" if text is None else safetensors.torch.save({"a": torch.ones(1)}, {"tree": text})
    return lambda path: replace_file(path, lambda fields: fields["extras"][0], lambda _: data)


LATER = {
    "field": in_manifest(lambda fields: fields, compression="zstd"),
    "kind": in_manifest(lambda fields: fields, kind="patch"),
    "table's field": in_manifest(table, scale=2),
    "dtype": in_manifest(table, dtype="float8"),
    "content": in_manifest(lambda fields: shard(fields)["parts"][0], content="index"),
    "rule": in_manifest(table, rule={"name": "Lion"}),
    "rule's field": in_manifest(table, rule={"name": "Adam", "amsgrad": 1.0}),
    "rate": in_manifest(table, rule={"name": "Adam", "lr": 10**400}),
    "column": with_column("scale"),
    "untracked marks": with_column("changed"),
    "tree's key": with_extra('{"deque": [1]}'),
    "tensor twice": with_extra('[{"tensor": "a"}, {"tensor": "a"}]'),
    "set of a tensor": with_extra('{"set": {"tensor": "a"}}'),
    "empty file": with_extra(None),
    "dense state": with_value("dense", lambda _: 5),
    "optimizer": with_value("optimizer", lambda state: list(state)),
    "parameter": with_value("optimizer", lambda state: state | {"state": {99: {}}}),
    "table's group": with_value("optimizer", lambda state: state | {"tables": {"tag": {}}}),
}
WRONG = {
    "rows": in_manifest(shard, rows=2**30),
    "steps": in_manifest(table, steps=2**63),
    "evicted": in_manifest(shard, evicted=2**63),
    "not whole": in_manifest(table, whole=False),
}


@pytest.mark.parametrize("change", LATER | WRONG)
def test_what_is_not_understood_is_refused_and_never_passed_over(change, tmp_path):
    Training("cpu").train([0]).save(tmp_path)
    file, target = (LATER | WRONG)[change](tmp_path), Training("cpu", seed=1).train([1])
    before = target.state()
    with refused(f"{file} .*{'upgrade heterps' if change in LATER else 'is damaged'}"):
        target.load(tmp_path)
    assert_same_bits(target.state(), before)


def test_other_files_and_notes_are_passed_over(tmp_path):
    def annotated(data):
        return safetensors.torch.save(safetensors.torch.load(data), {"author": "another program"})

    (source := Training("cpu").train([0])).save(tmp_path)
    file = replace_file(tmp_path, lambda record: shard(record)["parts"][0]["file"], annotated)
    (file.parent / "index").write_text("of a later heterps")
    assert problems_of([tmp_path]) == []
    assert_alike(Training("cpu", seed=1).load(tmp_path), source)


def test_the_server_refuses_options_and_receipts_that_a_load_does_not_read(tmp_path):
    heterps.save(tmp_path, comm := plain_tables("cpu"))
    in_manifest(lambda fields: table(fields)["options"], max_norm=1)(tmp_path)
    edit_manifest(tmp_path, lambda fields: fields.update(receipts=fields["extras"][0]))
    heterps.load(tmp_path, comm)
    with open_checkpoint(tmp_path) as checkpoint:
        with refused("manifest.json .*'max_norm' is unknown.*upgrade heterps"):
            Catalog(checkpoint, "all", writable=False)
        with refused("rank0.safetensors holds no receipts"):
            read_idempotency_log(checkpoint)


def test_a_delta_gets_no_room_for_rows_that_it_only_claims(tmp_path):
    heterps.save(tmp_path / "base", source := plain_tables("cpu"))
    push(source, [1]), heterps.save_delta(tmp_path / "delta", source)
    in_manifest(shard, rows=10**6)(tmp_path / "delta")
    heterps.load(tmp_path / "base", target := plain_tables("cpu"))
    with refused("now has 1 rows", heterps.StateError):
        heterps.load(tmp_path / "delta", target)
    assert target._engine.groups[0].index.arena.capacity < 10**5


def test_dense_state_that_fails_to_load_does_not_pass_for_a_refusal(tmp_path):
    def fail(*_):
        raise ValueError("not now")

    Training("cpu").save(tmp_path)
    (target := Training("cpu")).model.top.register_load_state_dict_pre_hook(fail)
    with refused("the tables hold .*not now", heterps.StateError):
        target.load(tmp_path)


def test_an_optimizer_may_keep_state_that_is_of_no_parameter(device, tmp_path):
    source, target = Training(device).train([0]), Training(device)
    source.optimizer.state["shared"] = {"step": torch.tensor(3.0)}
    source.save(tmp_path)
    assert_alike(target.load(tmp_path), source)


def test_an_initializer_of_numpy_numbers_reaches_the_server_exactly(tmp_path):
    init = heterps.Normal(np.float32(0.1), np.int64(2))
    heterps.save(tmp_path, plain_tables("cpu", init=init))
    with open_checkpoint(tmp_path) as checkpoint:
        served = Catalog(checkpoint, "all", writable=True).tables["t"].init
    assert (served.mean, served.std) == (float(init.mean), 2)


def test_the_library_reads_a_tensor_whose_key_is_not_unicode(tmp_path):
    heterps.save(tmp_path, plain_tables("cpu"), extra=(extra := {"\udc80": torch.tensor(1)}))
    assert heterps.read_extra(tmp_path) == extra
    assert len(safetensors.torch.load_file(next(tmp_path.glob("*/extra*")))) == 1


def laid_out(body, padding=0, **spans):
    entries = {
        name: {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        for name, (shape, *offsets) in spans.items()
    }
    text = json.dumps({"__metadata__": None, **entries}).encode()
    text += b" " * (-len(text) % 8 + padding)
    return struct.pack("<Q", len(text)) + text + body


TWO = struct.pack("<2f", 1.5, -2)


@pytest.mark.parametrize("padding", range(4))
def test_tensors_need_not_be_aligned_or_listed_in_order(padding):
    data = laid_out(TWO, padding, b=([], 4, 8), none=([0, 3], 4, 4), a=([1], 0, 4))
    assert_same_bits(tensors.parse(memoryview(bytearray(data)))[0], safetensors.torch.load(data))


@pytest.mark.parametrize(
    "spans",
    [
        {"a": ([2], 0, 8), "b": ([2], 0, 8)},
        {"a": ([1], 4, 8)},
        {"a": ([1], 0, 4)},
        {"a": ([2], 0, 12)},
        {"a": ([-1], 0, 8)},
        {"a": ([2], -8, 8)},
    ],
    ids=["overlap", "hole", "tail", "short", "no shape", "negative"],
)
def test_a_layout_that_the_library_refuses_is_refused(spans):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load(data := laid_out(TWO, **spans))
    with pytest.raises(ValueError, match="cannot be read as safetensors"):
        tensors.parse(memoryview(bytearray(data)))
