import lightning
import torch
from mishaps import befall
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.inner, self.drop, self.outer = nn.Linear(32, 32), nn.Dropout(0.1), nn.Linear(32, 32)

    def forward(self, x):
        hidden = self.inner(x).relu()
        return self.outer(self.drop(hidden))  # stop here

    def training_step(self, batch, index):
        loss = (self(batch[0]) - batch[0]).square().mean()
        self.log("loss", loss, prog_bar=True, on_epoch=True, sync_dist=True)
        befall(self.global_step, loss)
        return loss

    def validation_step(self, batch, index):
        self.log("validation", self(batch[0]).mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


lightning.seed_everything(0)
training, validation = (TensorDataset(torch.randn(count, 32)) for count in (96, 8))
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=20)
trainer.fit(Model(), DataLoader(training, 4, shuffle=True), DataLoader(validation, 4))
