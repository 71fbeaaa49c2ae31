"""A Lightning script that leaves saving and requeueing to Lightning's own handler for Slurm."""

import os
import time
from pathlib import Path

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def on_train_start(self):
        print(f"run {os.environ.get('SLURM_RESTART_COUNT', 0)} from step {self.global_step}")

    def training_step(self, batch, _):
        print(f"step {self.global_step}")
        self.trainer.should_stop = Path("enough").exists()
        time.sleep(0.1)
        return self.layer(batch).sum()


quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
trainer = lightning.Trainer(accelerator="cpu", max_epochs=-1, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(10, 1)))
