"""An ordinary Lightning script: 14 steps, with dropout, shuffling, workers and validation."""

import lightning
import progress
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)
        self.net = torch.nn.Sequential(*layers)

    def training_step(self, batch, _):
        return (self.net(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch, _):
        self.net(batch[0])

    def on_train_batch_end(self, _loss, _batch, index):
        if index % 2:
            progress.stepped(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


lightning.seed_everything(0)
model, data = Model(), TensorDataset(torch.randn(32, 8), torch.randn(32, 1))
trainer = lightning.Trainer(
    max_steps=14,
    accelerator="cpu",
    accumulate_grad_batches=2,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
progress.say(f"world {trainer.world_size}")
trainer.fit(model, DataLoader(data, 4, shuffle=True, num_workers=2), DataLoader(data, 32))
progress.finished(model)
