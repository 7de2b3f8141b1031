"""Time a training step in ddpfn and in its peers, in turns, on 2 ranks of one thread each.

python benchmarks/steps.py [--rounds 5] [--workload NAME ...] [--contender NAME ...]
"""

import argparse
import collections
import functools
import os
import socket
import statistics
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from workloads import WORKLOADS, Clock, build, peak_megabytes

TUNED = {"gradient_as_bucket_view": True, "static_graph": True}
RANKS = 2


def fused(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def tutorial(model):
    dist.init_process_group("gloo")
    return DDP(model), torch.optim.AdamW(model.parameters()), torch.Tensor.backward


def tuned(model):
    dist.init_process_group("gloo")
    return DDP(model, **TUNED), fused(model), torch.Tensor.backward


def fabric(model):
    from lightning.fabric import Fabric

    launcher = Fabric(accelerator="cpu", devices=RANKS, strategy="ddp")
    launcher.launch()
    return *launcher.setup(model, fused(model)), launcher.backward


def accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == RANKS
    return *accelerator.prepare(model, fused(model)), accelerator.backward


def alone(model):
    return model, fused(model), torch.Tensor.backward


def peer_rank(rank, prepare, name, port, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    model, data, size = build(name)
    model, optimizer, backward = prepare(model)
    # Slices of tensors: the peers pay nothing for loading or metrics, and ddpfn pays for both.
    clock, share = Clock(), size // RANKS
    for start in range(rank * share, len(data), size):
        optimizer.zero_grad()
        backward(clock(model, data[start : start + share]))
        optimizer.step()
    results.put((clock.milliseconds(), peak_megabytes()))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.2)  # gloo aborts a process that exits while its threads still hold tensors.


def peer(prepare, name):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(peer_rank, (prepare, name, port, results), RANKS)
    return [max(column) for column in zip(*(results.get() for _ in range(RANKS)), strict=True)]


def ours(transforms, name, backend=None):
    import ddpfn

    model, data, size = build(name)
    clocks, steps = collections.defaultdict(Clock), len(data) // size

    def loss(model, batch):
        clock = clocks[ddpfn.rank()]  # Virtual ranks share a process.
        value = clock(model, batch)
        if len(clock.times) < steps:
            return value
        return value, {"ms": ddpfn.Max(clock.milliseconds()), "MB": ddpfn.Max(peak_megabytes())}

    step = ddpfn.compose(
        ddpfn.train_step(loss),
        ddpfn.with_state(ddpfn.TrainState.create(model, fused(model))),
        ddpfn.with_sharded_sampler(data, size),
        *transforms(ddpfn),
    )
    result = ddpfn.run_distributed(step, RANKS, device="cpu", backend=backend, progress=False)
    return result.metrics["ms"], result.metrics["MB"]


def closure(step):
    return lambda state, batch: step(state, batch)


CONTENDERS = {
    "tuned DDP": (peer, tuned),
    "tutorial DDP": (peer, tutorial),
    "Fabric": (peer, fabric),
    "Accelerate": (peer, accelerate),
    "no communication": (peer, alone),
    "ddpfn": (ours, lambda d: []),
    "ddpfn, with_audit(False)": (ours, lambda d: [d.with_audit(False)]),
    "ddpfn, gloo": (functools.partial(ours, backend="gloo"), lambda d: []),
    "ddpfn, wrap_with(tuned DDP)": (ours, lambda d: [d.wrap_with(DDP, **TUNED)]),
    "ddpfn, with_allreduce_metrics": (ours, lambda d: [d.with_allreduce_metrics()]),
    "ddpfn, own transform (copies)": (ours, lambda d: [closure]),
    "ddpfn, own transform, with_donation": (ours, lambda d: [closure, d.with_donation()]),
    "ddpfn, with_virtual_ranks(6)": (ours, lambda d: [d.with_virtual_ranks(6)]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    for name in options.workload:
        runs = {who: [] for who in ["tuned DDP", *options.contender]}
        for _ in range(options.rounds):
            for who, results in runs.items():
                measure, setup = CONTENDERS[who]
                results.append(measure(setup, name))
        print(
            f"\n| {name} | ms a step | Speed over tuned DDP (range) | Peak MB |\n|---|---|---|---|"
        )
        for who, results in runs.items():
            ms, megabytes = map(statistics.median, zip(*results, strict=True))
            ratios = [
                base[0] / own[0] for base, own in zip(runs["tuned DDP"], results, strict=True)
            ]
            speed = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {who} | {ms:.2f} | {speed} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
