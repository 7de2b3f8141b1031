"""Time a training step in ddpfn and in its peers, in turns, on 2 ranks of one thread each.

python benchmarks/steps.py [--rounds 5] [--workload NAME ...] [--contender NAME ...]
"""

import argparse
import functools
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from turns import RANKS, Clock, race
from workloads import WORKLOADS, build, loss_fn

TUNED = {"gradient_as_bucket_view": True, "static_graph": True}
#: What ddpfn's ranks set for themselves. Every contender gets it.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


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


def peer_rank(rank, prepare, name, port, halves):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    model, data, size = build(name)
    model, optimizer, backward = prepare(model)
    # Slices of tensors: the peers pay nothing for loading or metrics, and ddpfn pays for both.
    clock, share = Clock(name), size // RANKS
    for start in range(rank * share, len(data), size):
        optimizer.zero_grad()
        middle, stop = start + share // (1 + halves), start + share
        backward(clock(model, data[start:middle]))
        if halves:
            backward(loss_fn(model, data[middle:stop]))
        optimizer.step()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.2)  # gloo aborts a process that exits while its threads still hold tensors.


def peer(prepare, name, halves=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(peer_rank, (prepare, name, port, halves), RANKS)


def mpi(_, name):
    launcher = Path(sys.executable).with_name("mpiexec.gforker")
    command = launcher, "-n", str(RANKS), sys.executable, Path(__file__).with_name("mpi_loop.py")
    local = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo"}
    subprocess.run([*command, name], env=os.environ | local, check=True)


def ours(transforms, name, backend=None, own=False):
    import ddpfn

    model, data, size = build(name)
    loss = Clock(name)

    def two_lines(state, batch):
        state, grads, metrics = ddpfn.grad(loss)(state, batch)
        return state.apply_gradients(grads), metrics

    step = ddpfn.compose(
        two_lines if own else ddpfn.train_step(loss),
        ddpfn.with_state(ddpfn.TrainState.create(model, fused(model))),
        ddpfn.with_sharded_sampler(data, size),
        *transforms(ddpfn),
    )
    ddpfn.run_distributed(step, RANKS, device="cpu", backend=backend, progress=False)


CONTENDERS = {
    "tuned DDP": (peer, tuned),
    "MPI loop": (mpi, None),
    "tutorial DDP": (peer, tutorial),
    "Fabric": (peer, fabric),
    "Accelerate": (peer, accelerate),
    "no communication": (peer, alone),
    "no communication, 2 micro-batches": (functools.partial(peer, halves=True), alone),
    "ddpfn": (ours, lambda d: []),
    "ddpfn, with_audit(False)": (ours, lambda d: [d.with_audit(False)]),
    "ddpfn, gloo": (functools.partial(ours, backend="gloo"), lambda d: []),
    "ddpfn, wrap_with(tuned DDP)": (ours, lambda d: [d.wrap_with(DDP, **TUNED)]),
    "ddpfn, with_allreduce_metrics": (ours, lambda d: [d.with_allreduce_metrics()]),
    "ddpfn, own step": (functools.partial(ours, own=True), lambda d: []),
    "ddpfn, with_virtual_ranks(4)": (ours, lambda d: [d.with_virtual_ranks(4)]),
}
#: Each contender is compared with those of these that were run.
BASES = "tuned DDP", "MPI loop", "ddpfn"


def speed(own, base):
    ratios = [theirs[0] / ours[0] for theirs, ours in zip(base, own, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--as", dest="who", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.update(ALLOCATOR, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    if options.who:
        run, setup = CONTENDERS[options.who]
        return run(setup, *options.workload)
    for name in options.workload:
        runs = {who: [] for who in options.contender}
        for _ in range(options.rounds):
            order = random.sample(options.contender, len(runs))
            commands = [[sys.executable, __file__, "--workload", name, "--as", w] for w in order]
            for who, result in zip(order, race(commands, name), strict=True):
                runs[who].append(result)
        bases = [base for base in BASES if base in runs]
        print("\n|", name, "| ms a step | Peak MB |", *(f"Speed over {base} |" for base in bases))
        print("|---" * (3 + len(bases)) + "|")
        for who, results in runs.items():
            ms, megabytes = map(statistics.median, zip(*results, strict=True))
            speeds = (f"{speed(results, runs[base])} |" for base in bases)
            print(f"| {who} | {ms:.2f} | {megabytes:.0f} |", *speeds, flush=True)


if __name__ == "__main__":
    main()
