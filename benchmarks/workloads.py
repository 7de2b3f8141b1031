"""The models that the benchmarks train, and the measure of their memory."""

import itertools
import re
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

#: The steps that are not timed. They hold the first four audits, whose cost losses.py measures.
WARM_UP = 24


def mlp(*widths):
    pairs = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


class Transformer(nn.Module):
    def __init__(self, width=192, layers=4, vocabulary=512):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.layers = nn.TransformerEncoder(layer, layers)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def convnet():
    blocks = [
        (nn.Conv2d(a, b, 3, 2, 1), nn.GroupNorm(4, b), nn.ReLU())
        for a, b in ((3, 32), (32, 64), (64, 128), (128, 128))
    ]
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(512, 10))


def vectors(*shape):
    return lambda rows: (torch.randn(rows, *shape), torch.randint(10, (rows,)))


#: Each has a model, its data, the global batch size, the steps to time, and those of one turn. A
#: turn lasts about 0.1 s, since a rank that has waited loses 3 ms before it is up to speed.
WORKLOADS = {
    "small MLP": (lambda: mlp(64, 128, 128, 10), vectors(64), 64, 900, 100),
    "large MLP": (lambda: mlp(1024, 2048, 2048, 10), vectors(1024), 64, 60, 3),
    "transformer": (Transformer, lambda rows: torch.randint(512, (2, rows, 64)), 16, 30, 1),
    "deep MLP": (lambda: mlp(*[64] * 40, 10), vectors(64), 64, 200, 20),
    "convnet": (convnet, vectors(3, 32, 32), 32, 100, 10),
}


def build(name):
    torch.manual_seed(0)
    model, data, size, steps, _ = WORKLOADS[name]
    return model(), TensorDataset(*data(size * (WARM_UP + steps + 1))), size


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def peak_megabytes():
    """This process's peak resident memory, less the library code that is mapped from files.

    Pages that it now shares with other processes count in proportion.
    """
    lines = Path("/proc/self/status").read_text() + Path("/proc/self/smaps_rollup").read_text()
    kb = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", lines)}
    return (kb["VmHWM"] - kb["RssFile"] - kb["RssShmem"] + kb["Pss_Shmem"]) / 1024
