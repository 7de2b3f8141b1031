"""Time what it costs to audit a loss, over whole runs of 1,000 steps on 2 ranks.

python benchmarks/losses.py [--rounds 5] [--steps 1000] [--workload NAME ...]
"""

import argparse
import os
import statistics
import time

import torch
from workloads import WORKLOADS, build, loss_fn

import ddpfn


def seconds(name, steps, checked):
    """The run's time from its first step to its last, with every audit in it."""
    model, data, size = build(name)

    def timed(shard):
        began.append(time.perf_counter())
        share = size // shard.world_size
        for step in range(steps):
            first = step * size % len(data) + shard.rank * share
            yield data[first : first + share]

    began, optimizer = [], torch.optim.AdamW(model.parameters(), fused=True)
    step = ddpfn.compose(
        ddpfn.train_step(loss_fn),
        ddpfn.with_state(ddpfn.TrainState.create(model, optimizer)),
        ddpfn.with_batches(timed),
        ddpfn.with_audit(checked),
        ddpfn.with_hook(lambda _, moment: moment.log({"seconds": time.perf_counter() - began[0]})),
    )
    return ddpfn.run_distributed(step, 2, device="cpu", progress=False).metrics["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument(
        "--workload", nargs="+", choices=WORKLOADS, default=["small MLP", "transformer"]
    )
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    for name in options.workload:
        pairs = [
            [seconds(name, options.steps, checked) for checked in (True, False)]
            for _ in range(options.rounds)
        ]
        costs = [100 * (on / off - 1) for on, off in pairs]
        plain = statistics.median(off for _, off in pairs)
        spread = f"{min(costs):.1f}% to {max(costs):.1f}%"
        print(f"{name}: {plain:.2f} s, and {statistics.median(costs):.1f}% more ({spread})")


if __name__ == "__main__":
    main()
