"""Make a job ten times as large, in one way at a time, and see how time and memory follow.

python benchmarks/scaling.py
"""

import time

import torch
from workloads import loss_fn, mlp, peak_megabytes

import ddpfn

#: Each gives the width of the model, the rows of the data and the steps, at a scale.
JOBS = {
    "steps": lambda scale: (64, 640, 2000 * scale),
    "rows": lambda scale: (64, 100_000 * scale, 100_000 * scale // 512),
    "parameters": lambda scale: (int(2000 * scale**0.5), 640, 10),
}


def measure(width, rows, steps):
    model = mlp(256, width, width, 10)
    data = torch.utils.data.TensorDataset(torch.randn(rows, 256), torch.randint(10, (rows,)))

    def at_the_end(state, moment):
        moment.log({"MB": peak_megabytes()})

    step = ddpfn.compose(
        ddpfn.train_step(loss_fn),
        ddpfn.with_state(
            ddpfn.TrainState.create(model, torch.optim.AdamW(model.parameters(), fused=True))
        ),
        ddpfn.with_sharded_sampler(data, 512 if rows > 640 else 64, steps=steps, shuffle=True),
        ddpfn.with_hook(at_the_end, every=steps),
    )
    start = time.perf_counter()
    result = ddpfn.run_distributed(step, 2, device="cpu", progress=False)
    seconds = time.perf_counter() - start
    held = sum(t.nbytes for t in (*model.parameters(), *data.tensors)) / 2**20
    return seconds, result.history[-1]["MB"], held


def main():
    measure(64, 640, 1)  # The first launch of a process is slower.
    print("| Ten times the | Seconds | Peak MB of a rank | MB given |\n|---|---|---|---|")
    for name, job in JOBS.items():
        pairs = zip(measure(*job(1)), measure(*job(10)), strict=True)
        print(
            f"| {name} | " + " | ".join(f"{a:.4g} to {b:.4g}" for a, b in pairs) + " |", flush=True
        )


if __name__ == "__main__":
    main()
