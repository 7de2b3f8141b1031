"""Time what the audits of a loss cost, in a run of 1,000 steps on 2 ranks.

python benchmarks/losses.py [--rounds 5] [--workload NAME ...]

Two runs differ by more than the audits cost, so the steps of one run are compared. The slowest
steps are taken to be the audited ones, which can only overstate the cost.
"""

import argparse
import itertools
import os
import statistics
import time

import torch
from workloads import WORKLOADS, build, loss_fn

import ddpfn
from ddpfn.gradients.audit import is_due

STEPS = 1000
AUDITS = sum(map(is_due, range(1, STEPS + 1)))


def percent_in_audits(name):
    model, data, size = build(name)
    times = []

    def timed(shard):
        share = size // shard.world_size
        for step in range(STEPS):
            times.append(time.perf_counter())
            first = step * size % len(data) + shard.rank * share
            yield data[first : first + share]

    def report(state, moment):
        steps = sorted(b - a for a, b in itertools.pairwise([*times, time.perf_counter()]))
        extra = sum(steps[-AUDITS:]) - AUDITS * statistics.median(steps)
        moment.log({"percent": 100 * extra / (sum(steps) - extra)})

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step = ddpfn.compose(
        ddpfn.train_step(loss_fn),
        ddpfn.with_state(ddpfn.TrainState.create(model, optimizer)),
        ddpfn.with_batches(timed),
        ddpfn.with_hook(report),
    )
    return ddpfn.run_distributed(step, 2, device="cpu", progress=False).metrics["percent"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--workload", nargs="+", choices=WORKLOADS, default=["small MLP", "transformer"]
    )
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    for name in options.workload:
        costs = [percent_in_audits(name) for _ in range(options.rounds)]
        spread = f"{min(costs):.1f}% to {max(costs):.1f}%"
        print(f"{name}: the audits add {statistics.median(costs):.1f}% ({spread})", flush=True)


if __name__ == "__main__":
    main()
