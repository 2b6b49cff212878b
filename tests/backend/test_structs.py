"""Python's view of the kernels' arguments, which it reads from the headers."""

import re
import struct
import subprocess
from pathlib import Path

import emulator
import pytest

import heterps
from heterps.backend import jit, structs
from heterps.backend.operands import RowFormat

PYTHON = "".join(path.read_text() for path in Path(heterps.__file__).parent.rglob("*.py"))
IN_FULL = {"kRun": "Deal::kRun"}


def claims(name):
    """What Python believes of a structure, as C++ conditions."""
    fields, size = structs.fields_of(name)
    has_base = bool(re.search(rf"struct {name} :", structs._CODE))
    name = IN_FULL.get(name, name)
    yield f"sizeof({name}) == {size}"
    for field in fields[has_base:]:
        yield f"__builtin_offsetof({name}, {field.name}) == {field.offset}"
        yield f"sizeof({name}::{field.name}) == {field.item_size * (field.length or 1)}"


def compiler_errors(source, conditions):
    text = emulator.PRELUDE + jit.source_text(source) + "using namespace heterps;\n"
    text += "".join(f'static_assert({each}, "{each}");\n' for each in conditions)
    command = ["g++", "-x", "c++", "-std=c++17", "-nostdinc++", "-fsyntax-only", "-w", "-"]
    command += jit.macros(source, RowFormat(16))
    return subprocess.run(command, input=text, text=True, capture_output=True).stderr


@pytest.mark.slow
def test_the_compiler_puts_each_field_and_constant_where_python_does(monkeypatch):
    used, read = set(), structs.layout.__wrapped__
    monkeypatch.setattr(structs, "layout", lambda name: used.add(name) or read(name))
    for kernel in jit.kernel_sources():
        structs.parameters(kernel)
    for name in re.findall(r'layout\("(\w+)"\)', PYTHON):
        structs.layout(name)
    constants = set(re.findall(r'"(k[A-Z]\w+)"', PYTHON))
    names = set(used)
    assert min(len(names), len(constants)) > 20
    for source in sorted({*jit.kernel_sources().values(), "../common/host_ops.h"}):
        text = re.sub("//.*", "", jit.source_text(source))
        declared = names & set(re.findall(r"^struct (?:alignas\S+ )?(\w+).* {$", text, re.M))
        named = constants & set(re.findall(r"\w+", text))
        conditions = [claim for name in declared for claim in claims(name)]
        conditions += [f"{IN_FULL.get(k, k)} == {structs.constant(k)}" for k in named]
        assert (compiler_errors(source, conditions) if conditions else "") == ""
        names, constants = names - declared, constants - named
    assert not names | constants
    assert "sizeof(Slot) == 1" in compiler_errors("index.cu", ["sizeof(Slot) == 1"])


def test_fields_are_filled_by_name_in_any_order():
    listed = {"bound": 4, "exact": None, "tables": 2, "keys": 1}
    expected = {"keys": 1, "tables": 2, "exact": 0, "bound": 4}
    packed = structs.layout("KeyList").pack(listed)
    for field in structs.fields_of("KeyList")[0]:
        assert struct.unpack_from("q", packed, field.offset) == (expected[field.name],)


def test_a_missing_or_unknown_field_is_refused():
    listed = {"keys": 1, "tables": 2, "exact": None}
    with pytest.raises(TypeError, match="KeyList needs its field bound"):
        structs.layout("KeyList").pack(listed)
    with pytest.raises(TypeError, match=r"KeyList lacks one of the fields .*'bonud'"):
        structs.layout("KeyList").pack(listed | {"bound": 4, "bonud": 4})
