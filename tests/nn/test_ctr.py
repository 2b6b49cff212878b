"""The Ctr row and CVM pooling, against float64 formulas."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import LocalTable, assert_same_bits, copied_state, jagged, table_state
from jobs import on_ranks
from row_oracle import CtrOracle

import heterps
from heterps import TableConfig, rules

OPTIMIZERS = ("adagrad", "adam", "shared_adam")
APART = {
    "embedx_lr_scale": 0.5,
    "embedx_initial_g2sum": 1.0,
    "embedx_betas": (0.7, 0.9),
    "embedx_bounds": (-0.002, 0.003),
    "eps": 1e-3,
}


def slots(optimizer):
    rule = rules.Ctr(optimizer=optimizer)
    return [
        TableConfig("a", 3, rule=rule, pooling="cvm", padding_key=-5),
        TableConfig("b", 8, rule=dataclasses.replace(rule, **APART), pooling="cvm"),
        TableConfig("c", 3, rule=rule),
        TableConfig("d", 133, rule=dataclasses.replace(rule, embedx_threshold=0), pooling="cvm"),
    ]


def draw(configs, samples):
    batch = {config.name: jagged(samples, 3, 12, "cpu") for config in configs}
    show = 4 * torch.randint(3, (samples,))
    width = sum(1 + config.dim + 2 * (config.pooling == "cvm") for config in configs)
    return batch, show, show * (torch.rand(samples) < 0.4), torch.randn(samples, width)


def follow_the_oracles(device, optimizer, rank=0, ranks=1, tolerance=2e-4, **place):
    """The loss is the mean over all ranks and micro-batches of a linear function of the output."""
    configs = slots(optimizer)
    module = heterps.EmbeddingBagCollection(configs, device=device, **place)
    optimizer, oracles = heterps.Optimizer(module), list(map(CtrOracle, configs))
    for step in range(6):
        drawn = [draw(configs, 8 + 5 * (at % ranks)) for at in range(ranks * (1 + step % 2))]
        total, pushes = sum(len(show) for _, show, _, _ in drawn), [[] for _ in configs]
        for at, (batch, show, click, grad) in enumerate(drawn):
            pooled, column = [], 0
            for oracle, pushed, (keys, lengths) in zip(
                oracles, pushes, batch.values(), strict=True
            ):
                bags = [bag.tolist() for bag in keys.split(lengths.tolist())]
                pooled.append(oracle.pool(bags))
                column += pooled[-1].shape[1]
                own = grad[:, column - 1 - oracle.config.dim : column].tolist()
                pushed += [
                    (k, own[s], show[s], click[s]) for s, bag in enumerate(bags) for k in bag
                ]
            if at % ranks == rank:
                out = module(batch, show=show, click=click).values()
                found = out.detach().cpu()
                np.testing.assert_allclose(found, np.hstack(pooled), tolerance, tolerance / 10)
                ((out * grad.to(device)).sum() * ranks / total).backward()
        if step % 3 == 2:
            optimizer.clip_grad_norm_(1e9)
        optimizer.step()
        for oracle, pushed in zip(oracles, pushes, strict=True):
            oracle.push(pushed)
            oracle.assert_state(table_state(module, oracle.config.name), rank, ranks, tolerance)
    assert all(
        any(row.embedx.q or row.embedx.t for row in oracle.rows.values()) for oracle in oracles
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_slots_of_several_dims_train_as_the_formulas_say(device, row_order, optimizer):
    follow_the_oracles(device, optimizer)


@on_ranks(launchers=["torchrun"])
def test_a_key_gets_one_update_from_all_ranks(job):
    follow_the_oracles(job.device, "adagrad", job.rank, job.size, group=job.group)


@on_ranks(launchers=["torchrun"], layouts=["2x1"], routes=["direct"])
def test_compression_leaves_show_and_click_exact(job):
    config = TableConfig("t", 2, rule=rules.Ctr(), pooling="cvm")
    module = heterps.EmbeddingBagCollection([config], device=job.device, compression="int16")
    keys, show = torch.arange(8), torch.full((8,), 100_003)
    module.comm.push_sparse("t", keys, torch.ones(8, 3), show=show, click=torch.ones(8))
    out = module.eval()({"t": keys}).values().cpu().double()
    torch.testing.assert_close(out[:, 0].expm1(), 2.0 * show.double(), rtol=3e-6, atol=0)
    torch.testing.assert_close(
        out[:, 2], torch.full((8,), -0.05 / 100_003).double(), rtol=0, atol=1e-8
    )


def ctr_table(device, **settings):
    return heterps.HashTable(TableConfig("t", 2, rule=rules.Ctr(**settings)), device=device)


def push(table, keys, show, click, grad=1.0):
    counts = {"show": torch.tensor(show), "click": torch.tensor(click)}
    table.push(torch.tensor(keys), torch.full((len(keys), 3), grad), **counts)


def test_embedx_is_made_at_the_threshold_and_skips_that_gradient(device):
    table = ctr_table(device)
    push(table, [1, 2, 3], [99, 100, 10], [0, 0, 10])
    embedx = table.pull(torch.tensor([1, 2, 3]))[:, 1:]
    assert not embedx[0].any()
    assert ((embedx[1:] > 0) & (embedx[1:] <= 1e-4)).all()
    assert len(embedx[1:].unique()) == 4


def test_counters_stay_exact_past_2_to_the_24(device):
    table = ctr_table(device)
    for count in (2**24, 1, 1, 1):
        push(table, [1], [count], [count])
    assert table_state(table)["clicks"].tolist() == [[2**24 + 3] * 2]


def test_no_show_and_a_rate_of_zero_move_nothing(device):
    table = ctr_table(device)
    push(table, [1], [200], [3])
    before = table_state(table)
    push(table, [1], [0], [0])
    assert_same_bits(table_state(table) | {"stamp": 0}, before | {"stamp": 0})
    table = ctr_table(device, lr=0)
    table.assign(torch.tensor([1]), torch.full((1, 3), 20.0))
    push(table, [1, 2], [200, 200], [3, 3])
    assert table.export()[1].tolist() == [[20] * 3, [0] * 3]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "bad", [(1, 0, torch.nan), (1, 0, torch.inf), (-2, 0, 1.0), (1, -1, 1.0), (torch.nan, 0, 1.0)]
)
def test_a_bad_count_or_gradient_is_dropped_whole(device, optimizer, bad):
    table = ctr_table(device, optimizer=optimizer)
    push(table, [1], [200], [3])
    before, (show, click, grad) = table_state(table), bad
    with pytest.warns(RuntimeWarning, match="dropped"):  # noqa: PT031
        push(table, [1], [show], [click], grad)
        assert table.stats()["dropped_updates"] == 1
    assert_same_bits(table_state(table) | {"stamp": 0}, before | {"stamp": 0})


def test_days_of_shrinking_follow_the_oracle(device, row_order):
    table = ctr_table(device, delete_after_days=2)
    oracle = CtrOracle(table.config)
    for day in range(6):
        keys, show = (
            (torch.randint(30, (40,)) + 10 * day).tolist(),
            torch.randint(9, (40,)).tolist(),
        )
        click = [count // 6 for count in show]
        push(table, keys, show, click)
        oracle.push(zip(keys, np.ones((40, 3)), show, click, strict=True))
        for each in (table, oracle):
            each.end_day()
            each.shrink()
        oracle.assert_state(table_state(table))
    assert table.stats()["evicted"] > 30
    assert max(row.unseen_days for row in oracle.rows.values()) == 2


def test_shrink_spares_a_row_whose_gradient_is_pending(device):
    module = heterps.EmbeddingBagCollection([TableConfig("t", 2, rule=rules.Ctr())], device=device)
    module.comm.pull_sparse("t", torch.tensor([2]))
    module({"t": torch.tensor([1])}, click=torch.ones(1)).values().sum().backward()
    module.comm.shrink()
    assert table_state(module, "t")["keys"].tolist() == [1]


def test_serving_exports_choose_by_score_and_reset_delta_score(device):
    tables = [TableConfig("t", 2, rule=rules.Ctr()), TableConfig("plain", 2)]
    comm = heterps.HeterComm(tables, device=device)
    table = LocalTable(comm, "t")
    push(table, [9], [50], [0])
    for _ in range(17):
        comm.end_day()
    push(table, [1, 2, 3, 4], [14, 15, 2, 20], [0, 0, 2, 0])
    keys, vectors = comm.export_serving("t")
    assert keys.tolist() == [2, 3, 4]
    assert_same_bits(vectors, table.find(keys)[0])
    push(table, [1, 2, 3], [1, 2, 3], [0, 0, 0])
    assert comm.export_serving("t", delta=True)[0].tolist() == [1, 3]
    assert comm.export_serving("t", delta=True)[0].tolist() == []
    with pytest.raises(ValueError, match=r"needs rules\.Ctr"):
        comm.export_serving("plain")


def one_slot(device, kind=heterps.EmbeddingBagCollection, **options):
    rule = rules.Ctr(embedx_threshold=0)
    return kind([TableConfig("t", 3, rule=rule, pooling="cvm", **options)], device=device)


def test_loss_scaling_and_clipping_leave_the_counts_alone(device):
    modules, batch = [one_slot(device) for _ in range(2)], {"t": torch.tensor([1, 2, 1, 1])}
    for module, enabled in zip(modules, (True, False), strict=True):
        optimizer, scaler = heterps.Optimizer(module), torch.amp.GradScaler(device, enabled=enabled)
        for _ in range(3):
            out = module(batch, click=torch.tensor([True, False, False, True])).values()
            scaler.scale(out.mean()).backward()
            scaler.unscale_(optimizer)
            norm = optimizer.clip_grad_norm_(0.1)
            scaler.step(optimizer)
            scaler.update()
        assert norm.item() == pytest.approx((4 * (9 + 1)) ** 0.5 / 24)  # Four columns of the six.
    torch.testing.assert_close(*map(copied_state, modules))
    assert table_state(modules[0], "t")["clicks"].tolist() == [[9, 6], [3, 0]]


def test_a_sequence_credits_each_key_with_its_sample(device):
    bags = one_slot(device)
    rows = heterps.EmbeddingCollection([TableConfig("t", 3)], share=bags)
    batch = {"t": (torch.tensor([1, 2, 1]), torch.tensor([2, 0, 1]))}
    counts = {"show": torch.tensor([1, 10, 100]), "click": torch.tensor([[1.0], [0], [7]])}
    out = rows(batch, **counts).values()
    assert out.shape == (3, 4)
    (out.sum() + bags(batch, **counts).values().sum()).backward()
    counts["show"].zero_()
    heterps.Optimizer(bags).step()
    state = table_state(bags, "t")
    assert state["clicks"].tolist() == [[202, 16], [2, 2]]
    assert state["vector"][1, 0].item() == pytest.approx(
        -0.05 * 2 * 3 / 2
    )  # Three samples, not six.


def test_weights_and_a_mean_scale_the_gradient_but_not_the_counts(device):
    config = TableConfig("t", 1, rule=rules.Ctr(), pooling="mean")
    module = heterps.EmbeddingBagCollection([config], device=device)
    batch = {"t": (torch.tensor([1, 2]), torch.tensor([2]), torch.tensor([4.0, 1.0]))}
    module(batch, click=torch.ones(1)).values().sum().backward()
    heterps.Optimizer(module).step()
    state = table_state(module, "t")
    assert state["clicks"].tolist() == [[1, 1], [1, 1]]
    assert state["vector"][:, 0].tolist() == pytest.approx([-0.05 * 2, -0.05 / 2])


def test_more_lookups_of_the_same_samples_do_not_scale_the_gradient(device):
    bags = one_slot(device)
    negatives = heterps.EmbeddingBagCollection([TableConfig("t", 3)], share=bags)
    keys, click = torch.arange(48), torch.zeros(48)
    calls = (negatives, slice(8, 48)), (bags, slice(4)), (bags, slice(4, 8))
    outs = [module({"t": keys[some]}, click=click[some]).values() for module, some in calls]
    (sum(out.sum() for out in outs) / 4).backward()
    heterps.Optimizer(bags).step()
    torch.testing.assert_close(table_state(bags, "t")["vector"][:, 0], torch.full((48,), -0.05))
    with pytest.raises(ValueError, match="EmbeddingCollection"):
        heterps.Embedding(3, name="t", share=bags)


def test_admission_and_eviction_apply_to_ctr_rows(device):
    module = one_slot(device, admit_after=2, max_rows=2)
    for keys in ([1, 1, 2, 2, 3], [2, 3], [3]):
        out = module({"t": torch.tensor(keys)}, click=torch.ones(len(keys))).values()
        out.sum().backward()
        heterps.Optimizer(module).step()
    assert not out.any()
    state = table_state(module, "t")
    assert (state["keys"].tolist(), state["clicks"].tolist()) == ([2, 3], [[1, 1], [1, 1]])


def test_bad_counts_are_refused_before_any_change(device):
    module, batch = one_slot(device), {"t": torch.tensor([1, 2])}
    for counts, error, message in (
        ({}, ValueError, "pass click="),
        ({"click": torch.ones(3)}, ValueError, "pass 2 counts"),
        ({"click": torch.ones(2), "show": [1, 1]}, TypeError, "show is a list"),
    ):
        with pytest.raises(error, match=message):
            module(batch, **counts)
    with torch.no_grad():
        assert not module(batch).values().any()
    assert module.comm.size("t") == 0
    with pytest.raises(ValueError, match=r"for tables with rules\.Ctr"):
        heterps.EmbeddingBagCollection([TableConfig("t", 2)], device=device)(
            batch, click=batch["t"]
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rules.Ctr(optimizer="sgd"), "optimizer"),
        (lambda: rules.Ctr(bounds=(1, -1)), "bounds"),
        (lambda: rules.Ctr(embedx_betas=(0.9, 1)), "embedx_betas"),
        (lambda: rules.Ctr(initial_g2sum=0), "initial_g2sum"),
        (lambda: rules.Ctr(decay=1.5), "decay"),
        (lambda: TableConfig("t", 4096, rule=rules.Ctr()), "dim"),
        (lambda: TableConfig("t", 4, rule=rules.Ctr(), dtype=torch.float16), "dtype"),
        (lambda: TableConfig("t", 4, rule=rules.Ctr(), init=heterps.Normal()), "init"),
        (lambda: heterps.Embedding(4, name="t", rule=rules.Ctr()), "EmbeddingCollection"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
