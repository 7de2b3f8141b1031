"""Rows of unequal length, and a small model of them that masks their padding."""

import torch
from support import plain, training
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import ddpfn


def text(count, seed=0):
    """Each row knows its number."""
    generator = torch.Generator().manual_seed(seed)
    lengths = (torch.randn(count, generator=generator) * 0.8 + 2.2).exp().clamp(2, 60).long()
    tokens = (torch.randint(1, 11, (n,), generator=generator).tolist() for n in lengths.tolist())
    return [{"number": number, "tokens": one} for number, one in enumerate(tokens)]


def lengths_of(rows):
    return [len(row["tokens"]) for row in rows]


def collate(rows):
    tokens = pad_sequence([torch.tensor(row["tokens"]) for row in rows], batch_first=True)
    return {"number": torch.tensor([row["number"] for row in rows]), "tokens": tokens}


def language_model(*middle, width=5):
    return nn.Sequential(nn.Embedding(11, width), *middle, nn.Tanh(), nn.Linear(width, 11)).double()


def next_token(model, batch):
    scores, targets = model(batch["tokens"][:, :-1]), batch["tokens"][:, 1:]
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten(), ignore_index=0)


def counting(loss):
    """It adds the padded tokens of all slices, those of the largest, and its most rows."""

    def counted(model, batch):
        size, rows = batch["tokens"].numel(), len(batch["tokens"])
        values = {"padded": ddpfn.Sum(size), "largest": ddpfn.Max(size), "rows": ddpfn.Max(rows)}
        return loss(model, batch), values

    return counted


def batches_of(rows, size, collate=collate):
    return [collate(rows[start : start + size]) for start in range(0, len(rows), size)]


def tuning(model, rows, size, *more, loss=next_token, collate_fn=collate, **options):
    return training(model, rows, size, *more, loss=loss, collate_fn=collate_fn, **options)


def plainly(model, rows, size, loss=next_token, collate=collate, **options):
    return plain(model, batches_of(rows, size, collate), loss, **options)
