"""Lightning with validation, checkpoints and TensorBoard."""

import lightning
import plant
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 2048), nn.Dropout(0.1), nn.Linear(2048, 32))

    def training_step(self, batch, index):
        loss = (self.layers(batch[0]) - batch[0]).square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        plant.check(self.global_step, loss)
        return loss

    def validation_step(self, batch, index):
        self.log("validation", self.layers(batch[0]).mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


training, validation = (TensorDataset(torch.randn(count, 32)) for count in (32, 8))
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=20, log_every_n_steps=2
)
trainer.fit(Model(), DataLoader(training, 4, shuffle=True), DataLoader(validation, 4))
