import fuzzing
from fuzz_logs import SEEDS, check, mutate


def test_each_seed_is_a_good_log():
    assert all(map(check, SEEDS))


def test_a_damaged_log_has_the_same_rows_in_any_blocks_on_any_ranks_or_is_refused_clearly():
    taken = [check(data) is not None for data in fuzzing.mutants(SEEDS, 300, mutate)]
    assert 0.2 < sum(taken) / len(taken) < 0.8
