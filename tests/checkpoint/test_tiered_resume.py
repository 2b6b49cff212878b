"""Each rule goes on to the bit in a new process, under a schedule, with its rows in every tier."""

import pytest
import torch
from checkpoint_helpers import with_another_process
from helpers import assert_same_bits, every_rule
from tier_helpers import Run, storage_over, tiers

import heterps

RULES = every_rule(embedx_threshold=1)


class Scheduled(Run):
    def __init__(self, device, rule, disk=None, rows=3000):
        storage = disk and storage_over("host+disk", disk, 2**20)
        super().__init__(device, storage, dims=(127, 127), rows=rows, rule=RULES[rule])
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)

    def step(self):
        super().step()
        self.schedule.step()


def resume(job, rule, folder):
    run = Scheduled(job.device, rule, folder / "second", rows=0)
    run.schedule.load_state_dict(heterps.load(folder / "half", run.emb, run.optimizer))
    heterps.save(folder / "whole", run.train(range(10, 20)).emb)
    fetched = tiers(run, "fetched")
    run.comm.close()
    return fetched["host"] > 0 and fetched["disk"] > 0


@with_another_process()
@pytest.mark.parametrize("rule", RULES)
def test_a_new_process_resumes_tiered_rows_to_the_bit(job, rule, tmp_path):
    device = job.shape.device
    first = Scheduled(device, rule, tmp_path / "first").train(range(10))
    heterps.save(tmp_path / "half", first.emb, first.optimizer, extra=first.schedule.state_dict())
    assert all(tiers(first, "rows").values())
    first.comm.close()
    assert job.run(resume, rule=rule, folder=tmp_path) == [True]
    heterps.load(tmp_path / "whole", (resumed := Scheduled(device, rule, rows=0)).emb)
    assert_same_bits(resumed.state(), Scheduled(device, rule).train(range(20)).state())
