"""Time a launch of 2 ranks that do almost nothing, beside torch.multiprocessing.spawn.

python benchmarks/launch.py [--rounds 5] [--hugging-face]
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

HUGGING_FACE = "--hugging-face" in sys.argv


def small():
    if HUGGING_FACE:
        import transformers

        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 8, "n_positions": 8}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2Model(config)
    else:
        model = torch.nn.Embedding(8, 8)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def one_step(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, optimizer = small()
    torch.nn.parallel.DistributedDataParallel(model)(torch.ones(1, 4).long())[0].sum().backward()
    optimizer.step()
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo may abort an ordinary exit, if its threads still hold tensors.


def spawn():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(one_step, (folder,), 2)


def training(steps, ranks):
    import ddpfn

    return ddpfn.compose(
        ddpfn.train_step(
            lambda model, batch: model(batch)[0].mean() if HUGGING_FACE else model(batch).mean()
        ),
        ddpfn.with_state(ddpfn.TrainState.create(*small())),
        ddpfn.with_sharded_sampler(torch.ones(steps * ranks, 4).long(), ranks),
    )


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure():
    """In a new process, since a first launch happens only once in each."""
    import ddpfn

    launch = functools.partial(
        ddpfn.run_distributed, training(1, 2), 2, device="cpu", progress=False
    )
    simulate = functools.partial(ddpfn.testing.simulate, training(10, 8), 8)
    times = [seconds(spawn), seconds(launch)]
    times += [statistics.median(seconds(call) for _ in range(9)) for call in (launch, simulate)]
    print(*times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hugging-face", action="store_true", help="train a tiny GPT-2")
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        return measure()
    command = [sys.executable, __file__, "--once", *sys.argv[1:]]
    rounds = [
        list(map(float, subprocess.check_output(command).split())) for _ in range(options.rounds)
    ]
    print("| Launch | Seconds | Speed over spawn |\n|---|---|---|")
    names = ["torch.multiprocessing.spawn", "run_distributed, first", "run_distributed, again"]
    for column, name in enumerate([*names, "simulate, 8 ranks by 10 steps"]):
        own = statistics.median(times[column] for times in rounds)
        ratio = statistics.median(times[0] / times[column] for times in rounds)
        print(f"| {name} | {own:.3f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
