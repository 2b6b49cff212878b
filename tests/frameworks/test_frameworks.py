"""Lightning and Accelerate, with no heterps code but the table and the Optimizer."""

import os
import subprocess
import sys
from pathlib import Path

import click_net
import jobs
import pytest
import torch

import heterps

HERE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore:::(lightning|accelerate)")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """Both frameworks leave variables behind."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def assert_same_weights(folder, prefix=""):
    ours, twin = (torch.load(folder / name / "weights.pt") for name in ("ours", "twin"))
    torch.testing.assert_close(click_net.weights(ours, prefix), click_net.weights(twin, prefix))


@pytest.mark.parametrize("strategy", ["auto", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_lightning_resumes_from_one_rank_on_two_and_then_on_one(tmp_path, strategy):
    from with_lightning import fit

    fit(tmp_path / "twin", 3, ours=False, accelerator="cpu")
    fit(tmp_path / "ours", 1, accelerator="cpu")
    done = subprocess.run(
        [sys.executable, HERE / "with_lightning.py", tmp_path / "ours", "2", "cpu", strategy],
        env=os.environ | jobs.ENVIRONMENT | {"MASTER_PORT": str(jobs.free_port())},
        capture_output=True,
        text=True,
        timeout=jobs.PATIENCE,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    saved = torch.load(tmp_path / "ours/last.ckpt")
    torch.testing.assert_close(torch.load(tmp_path / "ours/weights.pt"), saved["state_dict"])
    assert saved["epoch"] == 1
    fit(tmp_path / "ours", 3, accelerator="cpu")
    assert_same_weights(tmp_path, "net.")


def test_lightning_trains_and_resumes_on_a_gpu_by_default(gpu, tmp_path):
    from with_lightning import fit

    for name, epochs in (("twin", 3), ("ours", 1), ("ours", 3)):
        fit(tmp_path / name, epochs, name == "ours", devices=1)
    assert_same_weights(tmp_path, "net.")


def lightning_weights(module, **options):
    import lightning
    from with_lightning import QUIET

    options = {"max_epochs": 3, "logger": False, "enable_checkpointing": False} | options
    lightning.Trainer(devices=1, **QUIET, **options).fit(module)
    return click_net.weights(module.state_dict(), "net.")


@pytest.mark.parametrize(("precision", "tolerance"), [("16-mixed", 2e-3), ("bf16-true", 3e-2)])
def test_lightnings_precisions_and_clipping_by_value(device, precision, tolerance):
    from with_lightning import Clicks

    options = {
        "precision": precision,
        "gradient_clip_val": 0.05,
        "gradient_clip_algorithm": "value",
    }
    both = [
        lightning_weights(Clicks(ours), accelerator=device, **options) for ours in (True, False)
    ]
    torch.testing.assert_close(*both, rtol=0, atol=tolerance)


def test_lightning_toggles_between_two_optimizers(device):
    from with_lightning import Clicks

    class InTurns(Clicks):
        def __init__(self, ours):
            super().__init__(ours)
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(Clicks.training_step(self, batch))
                    optimizer.step()
                    optimizer.zero_grad()

        validation_step = None

        def configure_optimizers(self):
            return click_net.optimizer_for(self.net[0]), click_net.optimizer_for(self.net[2])

    both = [lightning_weights(InTurns(ours), accelerator=device) for ours in (True, False)]
    torch.testing.assert_close(*both)


def test_lightnings_fine_tuning_sets_the_rate_of_the_group_that_it_added(tmp_path):
    from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
    from with_lightning import Clicks

    class TableFirst(Clicks):
        def configure_optimizers(self):
            dense = torch.optim.SGD([*self.net[0].parameters(), self.net[2].bias], lr=0.1)
            if isinstance(self.net[0], heterps.Embedding):
                return heterps.Optimizer(self, dense)
            return dense

    class ThenTop(BaseFinetuning):
        def freeze_before_training(self, module):
            module.net[2].weight.requires_grad_(False)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[2], optimizer)
            if epoch >= 1:
                optimizer.param_groups[-1]["lr"] = 0.02 * epoch

    def build(ours):
        module = TableFirst(ours)
        if ours:
            module.net[0] = heterps.Embedding(
                4, name="item", **click_net.TABLE | {"rule": heterps.rules.SGD(0.1)}
            )
        return module

    def resumed(ours):
        import lightning

        saver = ModelCheckpoint(tmp_path / str(ours), "last", enable_version_counter=False)
        for epochs in (2, 3):
            trainer = lightning.Trainer(
                accelerator="cpu", max_epochs=epochs, logger=False, callbacks=[ThenTop(), saver]
            )
            trainer.fit(module := build(ours), ckpt_path=saver.best_model_path or None)
        return click_net.weights(module.state_dict(), "net.")

    torch.testing.assert_close(resumed(True), resumed(False))


def test_lightnings_moving_average_is_refused():
    from lightning.pytorch.callbacks import EMAWeightAveraging
    from with_lightning import Clicks

    with pytest.raises(heterps.StateError, match="dense submodules"):
        lightning_weights(Clicks(ours=True), accelerator="cpu", callbacks=[EMAWeightAveraging()])


def test_accelerate_resumes_from_one_rank_on_two_and_then_on_one(tmp_path):
    from accelerate.state import AcceleratorState
    from with_accelerate import fit

    try:
        fit(tmp_path / "twin", 3, ours=False)
        fit(tmp_path / "ours", 1)
        arguments = HERE / "with_accelerate.py", tmp_path / "ours", 1
        done = jobs.finish(jobs.start_ranks("torchrun", 2, arguments, fresh=True))
        assert done.returncode == 0, done.stderr[-4000:]
        fit(tmp_path / "ours", 1)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert_same_weights(tmp_path)
