"""A loop in nanoGPT's style: Muon with AdamW, a rate set by hand, and its own checkpoint.

Run it again with a later --stop, on any number of ranks, and it goes on from where it was.
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import ddpfn

STEPS, WARM_UP, BLOCK, BATCH = 60, 5, 16, 20
TEXT = b"Any number of ranks gives the answer that one process gives, or the run stops. " * 20
windows = torch.tensor(list(TEXT)).unfold(0, BLOCK + 1, 1)


class GPT(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Embedding(BLOCK, width)
        self.block = nn.TransformerEncoderLayer(width, 4, 64, 0, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(BLOCK, ids.device)
        return self.head(self.block(self.tokens(ids) + self.places.weight, mask, is_causal=True))


def optimizers(model):
    matrices = [p for p in model.block.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not one for one in matrices)]
    return [torch.optim.Muon(matrices), torch.optim.AdamW(others)]


def rate(step):
    return 0.02 * min((step + 1) / WARM_UP, (1 + math.cos(math.pi * step / STEPS)) / 2)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def main(path, stop):
    train = ddpfn.compose(
        ddpfn.train_step(loss_fn, max_grad_norm=1.0),
        ddpfn.with_sharded_sampler(windows, BATCH, steps=stop, shuffle=True),
        ddpfn.with_no_sync(2),
        ddpfn.with_allreduce_metrics(),
    )
    if path.exists():
        state = torch.load(path, map_location="cpu", weights_only=False)
    else:
        torch.manual_seed(0)
        model = GPT()
        state = ddpfn.TrainState.create(model, optimizers(model))
    for batch in ddpfn.batches(train, start=state.step):
        state, metrics = train(state.with_hyperparameters(lr=rate(state.step)), batch)
        if state.step % 10 == 0 and ddpfn.rank() == 0:
            print(f"Step {state.step}: loss {metrics['loss'].compute():.3f}")
            torch.save(state, draft := path.with_suffix(".draft"))
            draft.replace(path)  # So a kill in the middle of a save spares the one before.
    return state


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, default=2)
parser.add_argument("--stop", type=int, default=STEPS)
parser.add_argument("--out", type=Path, default="gpt.pt")
options = parser.parse_args()
state = ddpfn.on_ranks(lambda: main(options.out, options.stop), options.ranks, device="cpu")
