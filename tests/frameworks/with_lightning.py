"""A Lightning program. Its arguments are a folder, the epochs to reach, a device and a strategy."""

import sys
from pathlib import Path

import click_net
import lightning
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

QUIET = {"enable_progress_bar": False, "log_every_n_steps": 1}


class Clicks(lightning.LightningModule):
    def __init__(self, ours):
        super().__init__()
        self.net = click_net.network(ours)

    def training_step(self, batch):
        keys, labels = batch
        return (self.net(keys) - labels).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def train_dataloader(self):
        return click_net.loader(self.trainer.world_size)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = click_net.optimizer_for(self)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]


class InOrder(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.sampler.shuffle = False


def fit(folder, epochs, ours=True, **options):
    """Goes on from the folder's checkpoint, and leaves the weights there as rank 0 finds them."""
    model, last = Clicks(ours), Path(folder, "last.ckpt")
    trainer = lightning.Trainer(
        max_epochs=epochs,
        gradient_clip_val=0.3,
        accumulate_grad_batches=2,
        logger=CSVLogger(folder),
        callbacks=[
            InOrder(),
            LearningRateMonitor(log_weight_decay=True),
            ModelCheckpoint(folder, "last", enable_version_counter=False),
        ],
        **QUIET | options,
    )
    trainer.fit(model, ckpt_path=last if last.exists() else None)
    if trainer.is_global_zero:
        torch.save(model.state_dict(), Path(folder, "weights.pt"))


if __name__ == "__main__":
    folder, epochs, device, strategy = sys.argv[1:]
    fit(folder, int(epochs), accelerator=device, devices=2, strategy=strategy)
