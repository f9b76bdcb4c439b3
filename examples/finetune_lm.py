"""Fine-tune DistilGPT2 on texts of unequal lengths, on two ranks: python examples/finetune_lm.py

It needs transformers, and downloads the model (350 MB). The texts are paragraphs of Python's language reference, which
come with Python. The loss is a mean over tokens, so each batch counts by its tokens, in training and in validation.
Then one process does the same in plain PyTorch, with each step's texts in one batch, and the results are compared.
"""

from pydoc_data.topics import topics

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck

MODEL, RANKS, BATCH, ACCUMULATE = "distilbert/distilgpt2", 2, 2, 2
PARAGRAPHS = [" ".join(paragraph.split()) for paragraph in topics["types"].split("\n\n")]
TEXTS = [paragraph for paragraph in PARAGRAPHS if paragraph.endswith(".")]
TRAINING, VALIDATION = TEXTS[:32], TEXTS[32:43]
IGNORED = -100  # the label of padding

Batch = dict[str, torch.Tensor]
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token


def collate(texts: list[str]) -> Batch:
    batch = dict(tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)}


def count_tokens(batch: Batch) -> torch.Tensor:
    """Those that the loss is a mean over. A text's first token is not predicted."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


class LanguageModel(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        # Dropout would draw other masks on one process.
        self.net = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TRAINING, BATCH, sampler=DistributedSampler(TRAINING, shuffle=False), collate_fn=collate)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(VALIDATION, BATCH, collate_fn=collate)

    def training_step(self, batch: Batch) -> torch.Tensor:
        return self.net(**batch).loss

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", self.net(**batch).loss, batch_size=int(count_tokens(batch)), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.002, momentum=0.9)


def on_one_process() -> tuple[LanguageModel, float]:
    """The trained model, and its validation loss."""
    model = LanguageModel()
    optimizer = model.configure_optimizers()
    for batch in DataLoader(TRAINING, RANKS * BATCH * ACCUMULATE, collate_fn=collate):
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()
    with torch.no_grad():
        return model, model.net(**collate(VALIDATION)).loss.item()


if __name__ == "__main__":
    model = LanguageModel()
    trainer = Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=GuardedDDP(),
        callbacks=[ValSyncCheck(), TrainSyncCheck(batch_size_fn=count_tokens)],
        accumulate_grad_batches=ACCUMULATE,
        max_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model)
    if trainer.is_global_zero:
        alone, loss = on_one_process()
        pairs = zip(model.parameters(), alone.parameters(), strict=True)
        difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
        print(f"After {trainer.global_step} steps, the weights differ from those of one process by {difference:.1e}")
        print(f"The validation loss is {trainer.callback_metrics['val_loss']:.6f}, and on one process {loss:.6f}")
