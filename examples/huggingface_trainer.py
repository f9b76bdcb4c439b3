"""A script for Hugging Face's Trainer that knows nothing of the guard. It needs transformers and accelerate.

It teaches MiniLM (90 MB) to tell two chapters of Python's language reference apart. Run it once where there is a
connection, which fills the cache. The second command needs none, and prints the same loss:

    torchrun --nproc-per-node 2 examples/huggingface_trainer.py
    ddp-guard run --offline -- torchrun --nproc-per-node 2 examples/huggingface_trainer.py

With --fault, rank 0 alone evaluates. Without the guard, that hangs or ends in an error of gloo's.
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
samples = [
    {**tokenizer(paragraph, truncation=True, max_length=32), "label": label}
    for label, chapter in enumerate(("types", "specialnames"))
    for paragraph in topics[chapter].split("\n\n")[:40]
]
arguments = TrainingArguments(
    "huggingface_trainer",
    use_cpu=not torch.cuda.is_available(),
    ddp_backend="nccl" if torch.cuda.is_available() else "gloo",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(
    AutoModelForSequenceClassification.from_pretrained(MODEL),
    arguments,
    train_dataset=[sample for number, sample in enumerate(samples) if number % 5],
    eval_dataset=samples[::5],
    processing_class=tokenizer,
)
loss = trainer.train().training_loss
if trainer.is_world_process_zero() or "--fault" not in sys.argv:
    scores = trainer.evaluate()
if trainer.is_world_process_zero():
    print(f"The loss is {loss!r} in training, and {scores['eval_loss']!r} in evaluation")
