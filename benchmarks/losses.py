"""Time what the audits of a loss cost, in a run of 1,000 steps on 2 ranks.

python benchmarks/losses.py [--rounds 5] [--workload NAME ...]

Two whole runs differ by more than the audits cost. So each audited step is compared with the same
step of a run without audits, and what they take beyond that with the rest of their own run.
"""

import argparse
import itertools
import os
import statistics
import time

import torch
from workloads import WORKLOADS, build, loss_fn

import ddpfn
from ddpfn.util.schedule import is_due

STEPS = 1000
AUDITED = [step for step in range(STEPS) if is_due(step + 1)]


def seconds(name, audit):
    """Of the whole run, and of the steps at which an audit is due."""
    model, data, size = build(name)
    times = []

    def timed(shard):
        share = size // shard.world_size
        for step in range(STEPS):
            times.append(time.perf_counter())
            first = step * size % len(data) + shard.rank * share
            yield data[first : first + share]

    def report(state, moment):
        steps = [b - a for a, b in itertools.pairwise([*times, time.perf_counter()])]
        moment.log({"all": sum(steps), "due": sum(steps[step] for step in AUDITED)})

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step = ddpfn.compose(
        ddpfn.train_step(loss_fn),
        ddpfn.with_state(ddpfn.TrainState.create(model, optimizer)),
        ddpfn.with_batches(timed),
        ddpfn.with_hook(report),
        ddpfn.with_audit(audit),
    )
    metrics = ddpfn.run_distributed(step, 2, device="cpu", progress=False).metrics
    return metrics["all"], metrics["due"]


def percent_in_audits(name):
    (whole, audited), (_, plain) = seconds(name, True), seconds(name, False)
    return 100 * (audited - plain) / (whole - audited + plain)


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
