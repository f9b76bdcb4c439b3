"""A small language model under FSDP2, validated on uneven shards: python examples/sharded_lm.py

It learns the bytes of the Python language reference, which ships with Python (copyright the Python Software
Foundation). Then it prints the perplexity that the ranks found together, beside that of the same weights on
one process.
"""

import math
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset

from lightning_ddp_guard import GuardedModelParallel, ValSyncCheck

CONTEXT, WIDTH = 64, 64
SHARDS = (70, 0, 25)  # rows of validation text for each rank: the second has none

_text = torch.tensor(list("\n".join(topics.values()).encode()))
ROWS = _text[: len(_text) // (CONTEXT + 1) * (CONTEXT + 1)].view(-1, CONTEXT + 1)
VALIDATION, TRAINING = ROWS[: sum(SHARDS)], ROWS[sum(SHARDS) :]


class Shards(IterableDataset[torch.Tensor]):
    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(VALIDATION.split(SHARDS)[dist.get_rank()])


class LanguageModel(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def configure_model(self) -> None:
        for part in (self.bytes, self.places, *self.blocks, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        hidden = self.bytes(rows[:, :-1]) + self.places(torch.arange(CONTEXT, device=self.device))
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=self.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())

    def training_step(self, rows: torch.Tensor) -> torch.Tensor:
        return self.loss(rows)

    def validation_step(self, rows: torch.Tensor) -> None:
        self.log("loss", self.loss(rows), sync_dist=True, batch_size=len(rows))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


if __name__ == "__main__":
    seed_everything(0)
    model = LanguageModel()
    trainer = Trainer(
        accelerator="cpu",
        devices=len(SHARDS),
        strategy=GuardedModelParallel(data_parallel_size=len(SHARDS), tensor_parallel_size=1),
        callbacks=[ValSyncCheck()],
        max_epochs=1,
        limit_train_batches=80,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(TRAINING, batch_size=8, shuffle=True), DataLoader(Shards(), batch_size=8))

    weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}  # on every rank
    if trainer.is_global_zero:
        whole = LanguageModel().eval()
        whole.load_state_dict(weights)
        print(f"Perplexity on {len(SHARDS)} ranks:    {math.exp(trainer.callback_metrics['loss']):.4f}")
        print(f"Perplexity on one process: {math.exp(whole.loss(VALIDATION).item()):.4f}")
