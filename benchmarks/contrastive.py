"""Time a MiniLM contrastive step as it was written for one process, and with all_gather.

python benchmarks/contrastive.py [--rounds 5] [--slices 1]
"""

import argparse
import functools
import random
import statistics
import time

import torch
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

import ddpfn

NAME, RANKS, ROWS, STEPS = "sentence-transformers/all-MiniLM-L6-v2", 2, 32, 14
#: Audits come at steps 1, 2 and 5.
WARM_UP = 6


def collate(tokenizer, pairs):
    sides = zip(*pairs, strict=True)
    return tuple(dict(tokenizer(list(side), padding=True, return_tensors="pt")) for side in sides)


def loss_fn(join, model, batch):
    def embed(tokens):
        mask = tokens["attention_mask"][..., None]
        return F.normalize((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))

    questions, answers = (join(embed(side)) for side in batch)
    loss = F.cross_entropy(20 * questions @ answers.T, torch.arange(len(questions)))
    return loss, {"clock": ddpfn.Max(time.time())}


def seconds(join, model, pairs, tokenizer, slices):
    """A step after the audits, the whole run, and the last loss."""
    train = ddpfn.compose(
        ddpfn.train_step(functools.partial(loss_fn, join)),
        ddpfn.with_state(ddpfn.TrainState.create(model, torch.optim.SGD(model.parameters(), 1e-3))),
        ddpfn.with_sharded_sampler(pairs, ROWS, collate_fn=functools.partial(collate, tokenizer)),
        ddpfn.with_no_sync(slices),
    )
    start = time.perf_counter()
    history = ddpfn.run_distributed(train, RANKS, device="cpu", progress=False).history
    step = (history[-1]["clock"] - history[WARM_UP - 1]["clock"]) / (STEPS - WARM_UP)
    return step, time.perf_counter() - start, history[-1]["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--slices", type=int, default=1)
    options, draw = parser.parse_args(), random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModel.from_pretrained(NAME, add_pooling_layer=False)
    words = [word for word in sorted(tokenizer.vocab) if word.isascii() and word.isalpha()]
    pairs = [
        [" ".join(draw.choices(words, k=draw.randint(*span))) for span in ((4, 14), (10, 40))]
        for _ in range(ROWS * STEPS)
    ]
    joins = {"all_gather": ddpfn.all_gather, "unchanged": lambda rows: rows}
    found = {name: [] for name in joins}
    for _ in range(options.rounds):
        for name in random.sample(list(joins), 2):
            found[name].append(seconds(joins[name], model, pairs, tokenizer, options.slices))
    for name, runs in found.items():
        step, _, loss = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: {step:.2f} s a step, last loss {loss:.4f}")
    for number, what in enumerate(["A step", f"A run of {STEPS} steps"]):
        ratios = [
            ours[number] / theirs[number] for theirs, ours in zip(*found.values(), strict=True)
        ]
        print(f"{what}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
