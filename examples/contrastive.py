"""Train all-MiniLM-L6-v2 to match questions with answers, with all other rows as negatives.

A rank holds the activations of only a slice of its share, so the batch may be far larger than fits
at once. It needs `transformers`.
"""

import argparse
from pathlib import Path

import torch
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

import ddpfn

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS = [(f"What comes after {n}?", f"It is {n + 1}{', of course' * (n % 3)}.") for n in range(100)]
tokenizer = AutoTokenizer.from_pretrained(NAME)


def build():
    model = AutoModel.from_pretrained(NAME, add_pooling_layer=False)  # It comes with dropout off.
    return model, torch.optim.AdamW(model.parameters(), lr=5e-5, eps=1e-6)


def collate(pairs):
    sides = zip(*pairs, strict=True)
    return tuple(dict(tokenizer(list(texts), padding=True, return_tensors="pt")) for texts in sides)


def embed(model, tokens):
    mask = tokens["attention_mask"][..., None]
    return F.normalize((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))


def loss_fn(model, batch, join=ddpfn.all_gather):
    questions, answers = (join(embed(model, side)) for side in batch)
    scores = 20 * questions @ answers.T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="embedder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows-at-once", type=int, default=8)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    args = parser.parse_args()

    train = ddpfn.compose(
        ddpfn.train_step(loss_fn),
        ddpfn.with_state(ddpfn.TrainState.create(*build())),
        ddpfn.with_sharded_sampler(PAIRS, len(PAIRS), steps=args.steps, collate_fn=collate),
        ddpfn.with_no_sync(-(-len(PAIRS) // (args.ranks * args.rows_at_once))),
    )
    result = ddpfn.run_distributed(train, args.ranks)
    print("Losses:", *(f"{row['loss']:.5f}" for row in result.history))
    result.state.to_module().save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
