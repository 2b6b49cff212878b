"""The released names, signatures and flags. A release may add to interface.txt, but not take away.

`python tests/test_interface.py > tests/interface.txt` writes the present ones.
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import typer

import heterps
import heterps_trainers
from heterps.cli import app
from heterps.nn import outputs

PINNED = Path(__file__).with_name("interface.txt")
# Users get these from forward, and never name or construct them.
RETURNED = (outputs.PooledOutput, outputs.UnpooledOutput, outputs.FeatureRows)
PROTOCOLS = ("__contains__", "__enter__", "__getitem__", "__iter__", "__len__")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name != "self"
    ]
    return str(inspect.Signature(bare))


def is_ours(kind):
    return kind.__module__.startswith("heterps")


def assigned_names(kind):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def members(name, kind):
    names = set()
    for base in filter(is_ours, kind.__mro__):
        names |= {*vars(base), *assigned_names(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for member in sorted(name for name in names if name[0] != "_" or name in PROTOCOLS):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


def names_of(module):
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.ismodule(value):
            yield from names_of(value)
        elif not inspect.isclass(value):
            yield name + signature(value)
        else:
            is_given = value in (heterps.Ring, heterps.StorePath)
            is_built = not is_given and not issubclass(value, Exception)
            bases = [base.__name__ for base in value.__mro__[1:] if is_catchable(base)]
            yield name + (signature(value) if is_built else "") + "".join(f" < {b}" for b in bases)
            yield from members(name, value)


def is_catchable(base):
    """Whether a program may rely on `isinstance` or `except` with it."""
    if is_ours(base):
        return base.__name__ in heterps.__all__
    return base.__name__ not in ("ABC", "BaseException", "Exception", "Generic", "object")


def flags_of(name, command):
    for short, inner in sorted(getattr(command, "commands", {}).items()):
        yield from flags_of(f"{name} {short}", inner)
    if not hasattr(command, "commands"):
        arguments = [
            parameter for parameter in command.params if parameter.param_type_name == "argument"
        ]
        yield " ".join(
            [
                name,
                *(argument.name.upper() + "..." * (argument.nargs < 0) for argument in arguments),
            ]
        )
        for option in command.params:
            if option not in arguments:
                value = " VALUE" + "..." * option.multiple if not option.is_flag else ""
                is_unset = option.default is None or option.default is False
                default = "" if is_unset else f" = {option.default}"
                yield f"{name} {'/'.join(option.opts + option.secondary_opts)}{value}{default}"


def variables():
    sources = Path(heterps.__file__).parent.rglob("*.py")
    found = {name for path in sources for name in re.findall(r'"(HETERPS_\w+)"', path.read_text())}
    return [f"${name}" for name in sorted(found)]


def interface():
    return [
        *names_of(heterps),
        *(line for kind in RETURNED for line in members(f"<{kind.__name__}>", kind)),
        *names_of(heterps_trainers),
        *flags_of("heterps", typer.main.get_command(app)),
        *variables(),
    ]


def test_nothing_that_was_released_has_gone_or_changed():
    present = set(interface())
    assert [line for line in PINNED.read_text().splitlines() if line not in present] == []


def test_nothing_has_become_public_unnoticed():
    pinned = set(PINNED.read_text().splitlines())
    assert [line for line in interface() if line not in pinned] == []


def test_the_package_shows_no_names_but_those_and_its_modules():
    for module in (heterps, heterps.rules):
        shown = {name for name, member in vars(module).items() if not inspect.ismodule(member)}
        assert {name for name in shown if name[0] != "_"} <= set(module.__all__)


if __name__ == "__main__":
    print(*interface(), sep="\n")
