"""The pages' links lead somewhere, and the pages name all of the public interface and no more."""

import dataclasses
import inspect
import re

import pytest
import typer
from manual import PAGES, ROOT, prose_in, text_of

import heterps
from heterps.cli import app

MANUAL = "\n".join(text_of(page) for page in PAGES if page != "docs/architecture.md")
CODE = " ".join(re.findall(r"```.*?```|`.*?`", MANUAL, re.S))
"""All that is set as code, in a block or in a line."""

# Those of perf_analyzer, torchrun, mpirun and sbatch.
OTHER_PROGRAMS_FLAGS = {
    *("--shape", "--input-data"),
    *("--nnodes", "--nproc-per-node", "--rdzv-backend", "--rdzv-endpoint"),
    *("--shutdown-timeout", "--mca", "--cap-add"),
    *("--job-name", "--nodes", "--ntasks-per-node", "--gpus-per-node", "--cpus-per-task"),
    *("--exclusive", "--time", "--gpus-per-task", "--mpi", "--pty"),
}


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)$", prose_in(path.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each."""
    own = ROOT / page
    targets = (link.partition("#") for link in re.findall(r"\]\((.*?)\)", prose_in(text_of(page))))
    return [((own.parent / path).resolve() if path else own, at) for path, _, at in targets]


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path), path


def test_the_readme_links_to_every_page_and_example():
    linked = {path for path, _ in links_of("README.md")}
    assert {ROOT / page for page in PAGES[1:]} | set(ROOT.glob("examples/*/week.sh")) <= linked


@pytest.mark.parametrize("page", PAGES)
def test_all_code_is_in_blocks_that_the_test_of_samples_finds(page):
    assert re.findall(r".*(?:```|~~~|<pre).*|\n\n(?:    |\t).*", prose_in(text_of(page))) == []


@pytest.mark.parametrize("page", PAGES)
def test_prose_is_wrapped(page):
    lines = (re.sub(r"\]\(.*?\)", "]", raw) for raw in prose_in(text_of(page)).splitlines())
    assert [line for line in lines if len(line) > 110 and not line.startswith("|")] == []


def names_of(thing):
    """Its arguments, and the members that heterps gives it, with their arguments."""
    if inspect.isfunction(thing):
        return set(inspect.signature(thing).parameters) - {"self"}
    if not inspect.isclass(thing):
        return set()
    names = (
        {field.name for field in dataclasses.fields(thing)}
        if dataclasses.is_dataclass(thing)
        else set()
    )
    inherited = [base for base in thing.__mro__ if not base.__module__.startswith("heterps")]
    for name in set(dir(thing)) - {name for base in inherited for name in dir(base)} | {"__init__"}:
        if name == "__init__" or not name.startswith("_"):
            names |= {name, *names_of(getattr(thing, name))}
    return names


@pytest.mark.parametrize("module", [heterps, heterps.rules], ids=lambda each: each.__name__)
def test_each_public_name_is_documented(module):
    words = set(re.findall(r"\w+", CODE))
    missing = {
        public: {
            name for name in {public, *names_of(getattr(module, public))} - words if name[0] != "_"
        }
        for public in module.__all__
    }
    assert {public: names for public, names in missing.items() if names} == {}


def commands_under(command, name):
    yield name, command
    for own, subcommand in getattr(command, "commands", {}).items():
        yield from commands_under(subcommand, f"{name} {own}")


def test_the_documented_commands_and_flags_are_those_that_exist():
    commands = dict(commands_under(typer.main.get_command(app), "heterps"))
    assert [name for name in commands if name not in CODE] == []
    options = (option for command in commands.values() for option in command.params)
    flags = {
        flag
        for option in options
        for flag in option.opts + option.secondary_opts
        if flag[:2] == "--"
    }
    documented = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", CODE))
    assert documented - OTHER_PROGRAMS_FLAGS == flags | {"--help"}


def test_the_documented_environment_variables_are_those_that_are_read():
    sources = (path for top in ("heterps", "trainers") for path in (ROOT / top).rglob("*.py"))
    variable = re.compile(r"HETERPS_[A-Z_]+")
    read = {name for source in sources for name in variable.findall(source.read_text())}
    assert set(variable.findall(text_of("docs/interface.md"))) == read
