"""What a steady step sends beside the sum of its gradients. It is counted, and not timed.

python benchmarks/traffic.py [--job with_batches --ranks 8 64]

A job with a mean over tokens, micro-batches, clipping and checkpoints runs on simulated ranks. The
messages of one step are then passed through the code that real ranks use over gloo, with queues in
place of its sockets.
"""

import argparse
import collections
import concurrent.futures
import queue
import tempfile
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import ddpfn
from ddpfn.comm import distributed, doubling
from ddpfn.comm.group import as_they_are
from ddpfn.comm.threads import ThreadGroup

#: No audit, comparison of replicas or of rows, or merge of metrics falls on this step.
STEADY = 6


JOBS = "plain", "stream", "with_batches", "with_allreduce_metrics", "all_sum"


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def with_rows_seen(step):
    def counting(state, batch):
        state, metrics = step(state, batch)
        return state.replace(extras={"rows": ddpfn.all_sum(len(batch[0]))}), metrics

    return counting


def job(name, ranks, folder):
    torch.manual_seed(0)
    tokens = torch.randint(20, (4 * ranks * (STEADY + 1), 12))
    labels = tokens.masked_fill(torch.arange(12) > torch.randint(12, (len(tokens), 1)), -100)
    model, rows = (
        nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)),
        TensorDataset(tokens, labels),
    )
    data = ddpfn.with_sharded_sampler(Stream(rows) if name == "stream" else rows, 4 * ranks)
    if name == "with_batches":
        data = ddpfn.with_batches(lambda shard: DataLoader(rows, 4, sampler=shard.sampler(rows)))
    return ddpfn.compose(
        ddpfn.train_step(loss_fn, max_grad_norm=1.0),
        ddpfn.with_state(ddpfn.TrainState.create(model, torch.optim.AdamW(model.parameters()))),
        data,
        ddpfn.with_no_sync(2),
        *[ddpfn.with_allreduce_metrics()] * (name == "with_allreduce_metrics"),
        *[with_rows_seen] * (name == "all_sum"),
        ddpfn.with_checkpoints(folder, every=100),
    )


def exchanges(name, ranks):
    """For each exchange of the steady step, what each rank has put into it."""
    by_rank, swap = [[] for _ in range(ranks)], ThreadGroup.swap

    def recording(group, message, shorten=as_they_are):
        if group.step == STEADY:
            by_rank[group.rank].append((message, shorten))
        return swap(group, message, shorten)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(ThreadGroup, "swap", recording):
        ddpfn.testing.simulate(job(name, ranks, folder), ranks)
    return list(zip(*by_rank, strict=True))


def count(name, ranks):
    """The exchanges; the most messages and bytes of a rank; and the longest chain of messages."""
    found, wires = exchanges(name, ranks), collections.defaultdict(queue.SimpleQueue)

    def replay(rank):
        sizes, hops = [], 0

        def trade(peer, messages, receives):
            nonlocal hops
            if messages is not None:
                sizes.append(len(distributed.framed(messages)))
                wires[rank, peer].put((messages, hops + 1))
            theirs, their_hops = wires[peer, rank].get() if receives else ([], 0)
            hops = max(hops, their_hops)
            return theirs

        for exchange in found:
            doubling.swapped(rank, ranks, *exchange[rank], trade)
        # What does not fit in a frame follows it as a second message.
        return sum(1 + (size > distributed.FRAME) for size in sizes), sum(sizes), hops

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        return len(found), *map(max, zip(*pool.map(replay, range(ranks)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--job", choices=JOBS, default="plain")
    options = parser.parse_args()
    print("| Ranks | Exchanges | Messages from a rank | Bytes from a rank | Serial hops |")
    print("|---|---|---|---|---|")
    for ranks in options.ranks:
        cells = (f"{number:,}" for number in (ranks, *count(options.job, ranks)))
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
