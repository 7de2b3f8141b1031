"""Time whole fine-tunes of a Llama on rows of real lengths, in ddpfn and in its peers.

python benchmarks/ragged.py [--device cuda --ranks 1] [--data NAME ...] [--contender NAME ...]

All contenders make the same updates from the same weights, and their last losses are compared.
"""

import argparse
import copy
import functools
import gc
import os
import random
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from steps import ALLOCATOR
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import ddpfn

LONGEST, ROWS, SLICES, RATE = 512, 32, 4, 1e-4
#: The one that batch_rebalance always shuffles with.
SEED = 42
#: The median and the deviation of the logarithm of a row's GPT-2 tokens, in Self-Instruct's tasks,
#: in GSM8K's test problems and in the T0 mixture.
DATA = {"instructions": (90, 0.78), "GSM8K": (144, 0.35), "T0": (104, 0.95), "even": (256, 0)}
#: The width, the layers and the vocabulary.
MODELS = {"cpu": (128, 2, 1000), "cuda": (2048, 8, 32000)}


class Job(NamedTuple):
    model: torch.nn.Module
    rows: list[dict]
    lengths: list[int]
    collate: Callable
    device: torch.device
    steps: int

    @property
    def batch_size(self):
        return len(self.rows) // self.steps

    @property
    def slice_rows(self):
        return self.batch_size // dist.get_world_size() // SLICES

    @property
    def in_bfloat16(self):
        return self.device.type != "cpu"


def llama(device):
    width, layers, vocabulary = MODELS[device.type]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=max(4, width // 128),
        use_cache=False,
    )
    torch.manual_seed(SEED)
    with device:  # It is quicker to make there. Each contender gets it on the CPU, as if loaded.
        return transformers.LlamaForCausalLM(config).cpu()


def text(name, count, vocabulary):
    """Rows that count upwards from a random token, so that there is something to learn."""
    draw, (median, spread) = np.random.default_rng(SEED), DATA[name]
    lengths = draw.lognormal(np.log(median), spread, count).round().clip(8, LONGEST).astype(int)
    starts = draw.integers(vocabulary, size=count)
    pairs = zip(starts, lengths, strict=True)
    return [{"input_ids": (start + torch.arange(length)) % vocabulary} for start, length in pairs]


def collate(rows):
    labels = pad_sequence([row["input_ids"] for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def loss_fn(model, batch):
    return model(**batch).loss


def adamw(model):
    trained = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW(trained, RATE, weight_decay=0, fused=True)


def now(device):
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def order_of(job):
    """That of ddpfn's shuffle and of batch_rebalance, so that all see the same global batches."""
    return torch.randperm(len(job.rows), generator=torch.Generator().manual_seed(SEED)).tolist()


# Each contender returns the trained weights, and the times at the middle and the last step.


def own_loop(job, model, optimizer, backward, no_sync):
    """As the guides to gradient accumulation write it, with the tokens counted beforehand."""
    rank, size, times = dist.get_rank(), dist.get_world_size(), []
    mine = torch.tensor(order_of(job)).view(job.steps, size, -1)[:, rank]
    slices = iter(DataLoader(job.rows, job.slice_rows, sampler=mine.flatten(), collate_fn=collate))
    for step in range(1, job.steps + 1):
        batches = [next(slices) for _ in range(SLICES)]
        tokens = sum(batch["attention_mask"][:, 1:].sum() for batch in batches)
        dist.all_reduce(tokens)
        for number, batch in enumerate(batches, 1):
            batch = {key: value.to(job.device, non_blocking=True) for key, value in batch.items()}
            with no_sync() if number < SLICES and size > 1 else torch.enable_grad():
                with torch.autocast(job.device.type, torch.bfloat16, job.in_bfloat16):
                    loss = model(**batch, num_items_in_batch=tokens.item()).loss
                backward(loss * size)
        optimizer.step()
        optimizer.zero_grad()
        times += [now(job.device)] if step % (job.steps // 2) == 0 else []
    return job.model.state_dict(), times


def plain(job):
    job.model.to(job.device)
    model = (
        job.model if dist.get_world_size() == 1 else DDP(job.model, gradient_as_bucket_view=True)
    )
    return own_loop(job, model, adamw(model), torch.Tensor.backward, lambda: model.no_sync())


def accelerate(job):
    accelerator = Accelerator(cpu=job.device.type == "cpu")
    assert accelerator.num_processes == dist.get_world_size()
    model, optimizer = accelerator.prepare(job.model, adamw(job.model))
    return own_loop(job, model, optimizer, accelerator.backward, lambda: accelerator.no_sync(model))


def trainer(strategy, job):
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step % (job.steps // 2) == 0:
                times.append(now(job.device))

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=job.device.type == "cpu",
            bf16=job.in_bfloat16,
            per_device_train_batch_size=job.slice_rows,
            gradient_accumulation_steps=SLICES,
            train_sampling_strategy=strategy,
            max_steps=job.steps,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            seed=SEED,
            ddp_find_unused_parameters=False,
            dataloader_pin_memory=job.device.type != "cpu",
            logging_nan_inf_filter=False,
            logging_strategy="no",
            save_strategy="no",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        rows = [job.rows[n] for n in order_of(job)] if strategy == "sequential" else job.rows
        run = transformers.Trainer(
            job.model, arguments, job.collate, rows, optimizers=(adamw(job.model), None)
        )
        run.remove_callback(transformers.PrinterCallback)
        run.add_callback(Clock)
        run.train()
    return job.model.state_dict(), times


def ours(job, has_lengths=False, max_tokens=None):
    def clock(state, moment):
        moment.log({"clock": now(ddpfn.device())})

    more = {"collate_fn": job.collate, "lengths": job.lengths if has_lengths else None}
    train = ddpfn.compose(
        ddpfn.train_step(loss_fn),
        ddpfn.with_state(ddpfn.TrainState.create(job.model, adamw(job.model))),
        ddpfn.with_sharded_sampler(job.rows, job.batch_size, shuffle=True, seed=SEED, **more),
        ddpfn.with_no_sync(max_tokens=max_tokens) if max_tokens else ddpfn.with_no_sync(SLICES),
        *[ddpfn.with_autocast()] * job.in_bfloat16,
        ddpfn.with_hook(clock, every=job.steps // 2),
    )
    size = dist.get_world_size()
    result = ddpfn.run_distributed(train, size, device=job.device.type, progress=False)
    return result.state.params, [row["clock"] for row in result.history if "clock" in row]


CONTENDERS = {
    # Its default sampler draws another order. This one gives it the same shuffled rows as the rest.
    "Trainer": functools.partial(trainer, "sequential"),
    "Trainer, batch_rebalance": functools.partial(trainer, "batch_rebalance"),
    "Accelerate": accelerate,
    "plain PyTorch": plain,
    "ddpfn": ours,
    "ddpfn, lengths=": functools.partial(ours, has_lengths=True),
    # As many as the largest slice of any other contender has.
    "ddpfn, max_tokens=": functools.partial(
        ours, has_lengths=True, max_tokens=ROWS // SLICES * LONGEST
    ),
}


def timed(contender, job):
    """The seconds of the whole run and of a step in its second half, and the last loss."""
    AcceleratorState._reset_state(reset_partial_state=True)
    model = copy.deepcopy(job.model)
    gc.collect()
    dist.all_reduce(torch.zeros(1))
    start = now(job.device)
    weights, (middle, end) = contender(job._replace(model=model))
    seconds = now(job.device) - start
    model = copy.deepcopy(job.model).to(job.device).eval()
    model.load_state_dict(weights, strict=False)
    with torch.no_grad():
        batch = {key: value.to(job.device) for key, value in job.collate(job.rows[:4]).items()}
        return seconds, (end - middle) / (job.steps // 2), model(**batch).loss.item()


def report(name, runs):
    base = next(iter(runs))
    print(f"\n| {name} | Run, s | Late step, ms | Run over {base} | Late step over it | Loss |")
    print("|---" * 6 + "|")
    for who, results in runs.items():
        run, step, loss = map(statistics.median, zip(*results, strict=True))
        speeds = []
        for column in (0, 1):
            ratios = [a[column] / b[column] for a, b in zip(runs[base], results, strict=True)]
            spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)
            speeds.append(f"{statistics.median(ratios):.2f}x{spread}")
        cells = who, f"{run:.1f}", f"{1000 * step:.0f}", *speeds, f"{loss:.4f}"
        print("|", " | ".join(cells), "|", flush=True)


def race(contenders, name, job, rounds):
    runs, draw = {who: [] for who in contenders}, random.Random(SEED)
    for _ in range(rounds):
        for who in draw.sample(list(contenders), len(runs)):
            runs[who].append(timed(contenders[who], job))
    if dist.get_rank() == 0:
        report(name, runs)


def fine_tunes(options, device):
    model, contenders = llama(device), {who: CONTENDERS[who] for who in options.contender}

    def job(name, steps):
        # cuDNN's attention takes up to seconds for each new shape. ddpfn avoids it, so all may.
        torch.backends.cuda.enable_cudnn_sdp(name == "even")
        rows = text(name, steps * ROWS * options.ranks, model.config.vocab_size)
        return Job(model, rows, [len(row["input_ids"]) for row in rows], collate, device, steps)

    for contender in contenders.values():  # Each imports modules and loads kernels at first.
        timed(contender, job(options.data[0], 2))
    for name in options.data:
        race(contenders, name, job(name, options.steps), options.rounds)


def rank_main(rank, work, options, port):
    size, is_cpu = options.ranks, options.device == "cpu"
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if size > 1:  # Alone, the peers would take these for a reason to wrap the model in DDP.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if not is_cpu:
        torch.accelerator.set_device_index(rank)
    store, backend = dist.TCPStore("127.0.0.1", port), "gloo" if is_cpu else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    transformers.logging.set_verbosity_error()
    work(options, torch.device("cpu") if is_cpu else torch.device(options.device, rank))
    dist.destroy_process_group()


def launch(work, options):
    """One set of processes runs all contenders, so none of them pays for starting or importing."""
    os.environ.update(ALLOCATOR, OMP_NUM_THREADS="1")
    # A store that opens its own socket listens on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    torch.multiprocessing.spawn(rank_main, (work, options, store.port), options.ranks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=MODELS, default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=lambda text: int(text) // 2 * 2, default=200)
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA)[:3])
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    launch(fine_tunes, parser.parse_args())


if __name__ == "__main__":
    main()
