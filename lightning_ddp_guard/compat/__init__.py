"""Every private name of Lightning, torchmetrics and torch that the guard leans on."""
