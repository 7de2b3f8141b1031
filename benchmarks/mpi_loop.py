"""A hand-written loop on MPICH's all-reduce, with one flat gradient. steps.py starts it."""

import sys

import torch
from mpi4py import MPI
from turns import Clock
from workloads import build

world = MPI.COMM_WORLD
model, data, size = build(sys.argv[1])
params = list(model.parameters())
optimizer = torch.optim.AdamW(params, fused=True)
flat = torch.zeros(sum(param.numel() for param in params))
for param, part in zip(params, flat.split([param.numel() for param in params]), strict=True):
    param.grad = part.view_as(param)
clock, share, array = Clock(sys.argv[1]), size // world.size, flat.numpy()
for start in range(world.rank * share, len(data), size):
    flat.zero_()
    (clock(model, data[start : start + share]) / world.size).backward()
    world.Allreduce(MPI.IN_PLACE, array)
    optimizer.step()
