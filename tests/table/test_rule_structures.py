"""A rule is a class and a structure. Were they to disagree, kernels would pass a row's end."""

import subprocess

import pytest
from helpers import every_rule

from heterps import rules
from heterps.backend import jit
from heterps.backend.host import HostRuntime
from heterps.backend.operands import RowFormat
from heterps.table.rules import kernel_of

EVERY_RULE = list(every_rule().values())


def disagreements(chosen):
    """What the compiler says of the classes' claims."""
    lines = ['#include "ctr.h"', "using namespace heterps;"]
    for rule in chosen:
        name, of_element, of_row, settings = kernel_of(rule)
        lines += [
            f"static_assert({name}::kPerElement == {len(of_element)});",
            f"static_assert({name}::kPerRow == {len(of_row)});",
            f"static_assert(sizeof({name}::Settings) == {len(settings)} * sizeof(float));",
        ]
    command = ["g++", "-std=c++17", "-fsyntax-only", "-I", jit.SOURCES / "common", "-x", "c++", "-"]
    done = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    return done.stderr if done.returncode else ""


def test_each_class_has_the_settings_and_the_state_of_its_structure():
    assert not disagreements(EVERY_RULE)


def test_a_class_that_names_too_little_state_is_found(monkeypatch):
    monkeypatch.setattr(rules.Adam, "_element_state", ("m",))
    assert "static assertion failed" in disagreements([rules.Adam()])


def test_the_cpu_backend_was_built_with_each_rule():
    for rule in EVERY_RULE:
        assert HostRuntime().kernel("push", RowFormat(4, "Float32", kernel_of(rule).name))
    with pytest.raises(ValueError, match="no rule named Lamb"):
        HostRuntime().kernel("push", RowFormat(4, "Float32", "Lamb"))
