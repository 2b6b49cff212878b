"""A served table's keys with no row read the row of its `unknown_key`."""

import pytest
import torch
from servers import Server, assert_bits
from small_rows import as_read
from torch.testing import assert_close

import heterps
from heterps import TableConfig, rules
from heterps.table.quantize import ROW_DTYPES

UNKNOWN, PADDING, KNOWN, NEW = -1, 0, 7, 2**60
KEYS = torch.tensor([KNOWN, NEW, PADDING, UNKNOWN])


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        keys = {"unknown_key": UNKNOWN, "padding_key": PADDING}
        table = TableConfig("t", 4, pooling="mean", rule=rules.SGD(1.0), admit_after=2, **keys)
        self.bags = heterps.EmbeddingBagCollection([table], device=device)

    def forward(self, keys):
        return {"pooled": self.bags({"t": keys}).values()}


@pytest.mark.parametrize(("dtype", "ranks"), [("float32", 1), ("int8", 1), ("int4", 2)])
def test_every_read_gives_the_unknown_row_of_the_latest_delta(tmp_path, device, dtype, ranks):
    model, bags = Model(device).eval(), torch.stack((KEYS, KEYS.clamp(min=0)))
    model.bags.comm.build_ps("t", KEYS[:1], known := torch.randn(1, 4))
    heterps.save(base := tmp_path / "base", model, example=(bags.to(device),))

    def check(client, unknown):
        rows = as_read(torch.cat((known, unknown, torch.zeros(1, 4), unknown)), ROW_DTYPES[dtype])
        values, found = client.find("t", KEYS)
        assert_bits(values, rows)
        assert found.tolist() == [True, False, False, bool(unknown.any())]
        assert_bits(client.find_all({"t": KEYS})["t"], rows)
        means = torch.stack((rows.sum(0) / 3, rows[:2].mean(0)))
        assert_close(client.pool("t", bags.flatten(), torch.tensor([4, 4])), means)
        assert_close(client.predict({"keys": bags})["pooled"], means)

    with Server(base, "--watch", tmp_path, "--dtype", dtype, device=device, ranks=ranks) as server:
        check(server.client(), torch.zeros(1, 4))
        model.bags.comm.build_ps("t", KEYS[3:], unknown := torch.randn(1, 4))
        heterps.save_delta(tmp_path / "delta", model)
        server.wait_to_serve(tmp_path / "delta")
        check(server.client(), unknown)


def test_a_writable_server_trains_the_unknown_row_and_replays_that(tmp_path, device):
    model = Model(device)
    heterps.save(tmp_path, model)
    with Server(tmp_path, "--writable", device=device) as server:
        for keys in (KEYS, KEYS[:1]):
            assert_bits(server.client().pull("t", keys), model.bags.comm.pull_sparse("t", keys))
            server.client().push("t", keys, torch.ones(len(keys), 4))
            model.bags.comm.push_sparse("t", keys, torch.ones(len(keys), 4))
    with Server(tmp_path, "--writable", device=device) as server:
        values, found = server.client().find("t", KEYS)
    assert found.tolist() == [True, False, False, True]
    assert_bits(values, model.bags.comm.find("t", KEYS)[0])
    assert (values[1] < -3.9).all()
