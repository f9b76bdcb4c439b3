#!/bin/sh
# Run on each of two nodes:   ./torchrun.sh FIRST_NODE 0   and   ./torchrun.sh FIRST_NODE 1
# The firewall must let through the master's port and the port range. A fixed --master-port is used
# because torchrun's c10d rendezvous would move the master to a random one.
export DDP_GUARD_PORT_RANGE=20000-20100

exec python -m torch.distributed.run --nnodes 2 --nproc-per-node 1 \
    --master-addr "$1" --master-port 29500 --node-rank "$2" \
    "$(dirname "$0")/train.py" --num-nodes 2 --devices 1
