"""Changed checkpoints, imports and requests are taken or clearly refused."""

import contextlib

import fuzz_checkpoints
import fuzz_paddle
import fuzz_requests
from fuzzing import mutants
from grpc import StatusCode


def outcomes(target, inputs):
    target.outcomes.clear()
    for data in inputs:
        target.check(data)
    return target.outcomes


def test_a_changed_checkpoint_is_loaded_or_refused_by_name(tmp_path):
    target, seeds = fuzz_checkpoints.Target(tmp_path), fuzz_checkpoints.SEEDS
    assert outcomes(target, seeds) == {"loaded"}
    found = outcomes(target, mutants(seeds, 200, fuzz_checkpoints.mutate))
    assert found >= {"no manifest", "no tensors", "refused", "loaded"}


def test_a_changed_paddle_model_is_imported_or_refused_by_line(tmp_path):
    target, seeds = fuzz_paddle.Target(tmp_path), fuzz_paddle.SEEDS
    assert outcomes(target, seeds) == {"imported"}
    assert outcomes(target, mutants(seeds, 150, fuzz_paddle.mutate)) == {"imported", "refused"}


def test_a_changed_request_is_answered_or_refused_as_the_clients_fault(tmp_path):
    with contextlib.closing(fuzz_requests.Target(tmp_path)) as target:
        assert outcomes(target, fuzz_requests.SEEDS) == {200, StatusCode.OK}
        found = outcomes(target, mutants(fuzz_requests.SEEDS, 1000, fuzz_requests.mutate))
        assert found >= {200, 400, StatusCode.OK, StatusCode.INVALID_ARGUMENT}
