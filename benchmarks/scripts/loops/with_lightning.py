"""Lightning, with its logger and checkpoints."""

import lightning
import torch
import torch.nn.functional as F
from common import groups, network, samples, shuffled, warm_up
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, index):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(groups(self), lr=3e-3)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


lightning.seed_everything(0)
data = samples()
trainer = lightning.Trainer(
    max_epochs=100,
    limit_train_batches=4,
    log_every_n_steps=1,
    gradient_clip_val=0.5,
    default_root_dir="out",
)
trainer.fit(Classifier(), DataLoader(data, 8, **shuffled()), DataLoader(data, 128))
