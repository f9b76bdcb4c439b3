"""Where gloo and NCCL will listen, and whether the other hosts can reach them there."""
