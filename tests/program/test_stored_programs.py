"""Every version must run the programs under stored/, which are never changed or removed.

A new format gets a folder of its own: `python THIS_FILE FOLDER` writes one, with some inputs and
what the live model then gave for them in its `extra`.
"""

import copy
import functools
import random
import sys
from pathlib import Path

import pytest
import torch
from test_tracing import Zoo, batch_of, by_value, dlrm, in_place, packed, padded, scorer_of

import heterps
from heterps.checkpoint.reader import open_checkpoint
from heterps.errors import ServerError
from heterps.nn.flatten import flatten_inputs
from heterps.program import operators
from heterps.program.graph import VERSION, Graph
from heterps.program.index_checks import IndexChecks
from heterps.serving.program_scorer import ProgramScorer, _zero_rows
from heterps.serving.settings import Limits

CPU, STORED = torch.device("cpu"), Path(__file__).parent / "stored"


def everything(m, b):
    return {each.__name__: each(m, b) for each in (dlrm, padded, in_place, packed, by_value)}


def test_the_present_format_has_a_stored_program():
    assert (STORED / f"v{VERSION}").is_dir()


@pytest.mark.parametrize("folder", sorted(STORED.glob("v*")), ids=lambda folder: folder.name)
def test_a_stored_program_gives_what_its_model_gave(folder, device):
    model = Zoo(None, device)
    inputs, expected = heterps.load(folder, model)
    scorer = scorer_of(folder, model)
    (found,) = scorer.score([scorer.prepare({n: t.numpy() for n, t in inputs.items()}, Limits())])
    torch.testing.assert_close({n: torch.from_numpy(a) for n, a in found.items()}, expected)


def test_each_allowed_operator_exists_and_each_that_takes_indices_is_checked():
    assert [name for name in operators._ALLOWED if not hasattr(torch.ops.aten, name)] == []
    checked = {name for name in vars(IndexChecks) if name[0] != "_"} - {"div", "fmod"}
    assert checked == {name.lstrip("_") for name in operators._INDEXING.split()}
    for name in ("from_file.default", "add.str", "add.__class__", "empty.memory_format", "set_"):
        assert operators.allowed_operator(name) is None


def _places(node):
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(item, dict | list):
            yield from _places(item)


def test_a_changed_program_is_refused_or_runs_and_evaluates_no_text(tmp_path):
    with open_checkpoint(STORED / f"v{VERSION}") as checkpoint:
        stored, dense = map(
            checkpoint.value, (checkpoint.manifest.program, checkpoint.manifest.dense)
        )
        inputs = {name: tensor.numpy() for name, tensor in checkpoint.extra()[0].items()}
    code = f"open({str(tmp_path / 'mark')!r}, 'w')"
    strange = [code, ["eval", code], {"size": code}, {"torch": "load"}, {"value": 10**6}, -1, 2**62]
    strange += [None, [], {}, ["**", 10, 10**10], "look_up", 0.5, torch.ones(1)]
    draw, outcomes = random.Random(0), set()
    for _ in range(150):
        node, key = draw.choice(list(_places(changed := copy.deepcopy(stored))))
        node[key] = draw.choice(strange)
        try:
            graph = Graph.from_stored(changed)
            scorer = ProgramScorer(graph, dense, CPU, functools.partial(_zero_rows, CPU), Limits())
            scorer.score([scorer.prepare(inputs, Limits())])
            outcomes.add("runs")
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ServerError):
            outcomes.add("refused")
    assert outcomes == {"runs", "refused"}
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="version 2"):
        Graph.from_stored(stored | {"version": 2})


if __name__ == "__main__":
    zoo, batch = Zoo(everything).eval(), batch_of(5, 4, seed=3)
    with torch.no_grad():
        extra = flatten_inputs({"batch": batch}), zoo(batch)
    heterps.save(sys.argv[1], zoo, example=(batch_of(4, 3),), extra=extra)
