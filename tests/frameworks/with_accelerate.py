"""An Accelerate program. Its arguments are a folder, and the epochs to add."""

import sys
from pathlib import Path

import click_net
import torch
from accelerate import Accelerator


def fit(folder, epochs, ours=True):
    """Goes on from the folder's checkpoint, and leaves the weights there as rank 0 finds them."""
    model, saved = click_net.network(ours), Path(folder, "state")
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=2, step_scheduler_with_optimizer=False
    )
    optimizer = click_net.optimizer_for(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, optimizer, scheduler, click_net.loader(accelerator.num_processes)
    )
    if saved.exists():
        accelerator.load_state(saved)
    for _ in range(epochs):
        for keys, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(keys) - labels).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
    accelerator.save_state(saved)
    if accelerator.is_main_process:
        torch.save(accelerator.get_state_dict(model), Path(folder, "weights.pt"))
    accelerator.end_training()


if __name__ == "__main__":
    fit(sys.argv[1], int(sys.argv[2]))
