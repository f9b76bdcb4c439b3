"""The private names of torch and torchmetrics."""
