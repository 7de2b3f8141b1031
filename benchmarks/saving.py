"""How long a routine save of 1 GB stops training, beside torch's `async_save`.

python benchmarks/saving.py

The stall is the time between two steps that have a save between them. The time lost is all that a
run with one save takes longer than a run without, which on the CPU includes the cores that the
writing takes from the steps.
"""

import argparse
import itertools
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import ddpfn

RANKS, STEPS, SAVE_AT = 2, 17, 9


def job(megabytes):
    """With AdamW's two slots, the state is three times the weights."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(megabytes // 12)))
    return model, torch.optim.AdamW(model.parameters(), fused=True), torch.randn(8, 1024)


def loss_fn(model, batch):
    return model(batch).square().mean()


def ours(megabytes, folder):
    """The times at which each step began, and at which its update was made."""
    model, optimizer, data = job(megabytes)

    def timed(step):
        def call(state, batch):
            began = time.perf_counter()
            state, _ = step(state, batch)
            return state, {"times": ddpfn.Gather([(began, time.perf_counter())][ddpfn.rank() :])}

        return call

    step = ddpfn.compose(
        ddpfn.train_step(loss_fn),
        timed,
        ddpfn.with_donation(),
        ddpfn.with_state(ddpfn.TrainState.create(model, optimizer)),
        ddpfn.with_sharded_sampler(data.repeat(STEPS, 1), 8),
        ddpfn.with_checkpoints(folder, every=SAVE_AT),
    )
    options = {"device": "cpu", "progress": False, "return_state": False}
    return ddpfn.run_distributed(step, RANKS, **options).metrics["times"]


def torchs(megabytes, folder):
    def main():
        model, optimizer, data = job(megabytes)
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        group, times = dist.new_group(backend="gloo"), []
        for step in range(1, STEPS + 1):
            began = time.perf_counter()
            optimizer.zero_grad()
            loss_fn(wrapped, data.chunk(RANKS)[ddpfn.rank()]).backward()
            optimizer.step()
            times.append((began, time.perf_counter()))
            if step == SAVE_AT:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saving = dcp.async_save(state, checkpoint_id=folder, process_group=group)
        saving.result()
        return times

    return ddpfn.on_ranks(main, RANKS, device="cpu")


def stall_and_loss(times):
    steady = statistics.median(b[0] - a[0] for a, b in itertools.pairwise(times[5:9]))
    whole = times[-1][1] - times[SAVE_AT - 1][1]
    return times[SAVE_AT][0] - times[SAVE_AT - 1][1], whole - steady * (STEPS - SAVE_AT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    options, found = parser.parse_args(), {"async_save": [], "ddpfn": []}
    for _ in range(options.rounds):
        for name, contender in (("async_save", torchs), ("ddpfn", ours)):
            with tempfile.TemporaryDirectory() as folder:
                found[name].append(stall_and_loss(contender(options.megabytes, folder)))
    print("| Seconds | The stall | The time lost |\n|---|---|---|")
    for name, rounds in found.items():
        columns = zip(*rounds, strict=True)
        cells = (f"{statistics.median(c):.2f} ({min(c):.2f} to {max(c):.2f})" for c in columns)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
