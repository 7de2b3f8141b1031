"""Self-distillation as in DINO: a teacher that follows the student, and a running centre."""

import argparse
import copy

import torch
from torch import nn
from torch.nn import functional as F

import ddpfn

EPOCHS, BATCH, MOMENTUM = 4, 50, 0.9
torch.manual_seed(0)
points = 2 * torch.randn(4, 8)[torch.randint(4, (310,))] + 0.3 * torch.randn(310, 8)
views = torch.utils.data.TensorDataset(*(points + 0.3 * torch.randn(310, 8) for _ in range(2)))


class DinoLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, predicted, wanted):
        targets = F.softmax((wanted - self.centre) / 0.1, 1)
        self.centre = self.centre.lerp(wanted.mean(0), 0.3)  # A mean over all ranks' rows.
        return F.cross_entropy(predicted / 0.2, targets)


student = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 6))
teacher, criterion = copy.deepcopy(student).requires_grad_(False), DinoLoss()


def loss_fn(model, batch):
    return criterion(model(batch[0]), teacher(batch[1]))


def main():
    state = ddpfn.TrainState.create(student, torch.optim.AdamW(student.parameters(), lr=0.01))
    train = ddpfn.compose(
        ddpfn.train_step(loss_fn),
        ddpfn.with_sharded_sampler(views, BATCH, epochs=EPOCHS),
        ddpfn.with_allreduce_metrics(),
    )
    losses = []
    for batch in ddpfn.batches(train):
        state, metrics = train(state, batch)
        for name, weight in teacher.named_parameters():
            weight.lerp_(state.params[name], 1 - MOMENTUM)
        losses.append(metrics["loss"].compute())
    return state, losses


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, default=2)
# The function has captured the teacher and the criterion, so they come back as it has left them.
state, losses = ddpfn.on_ranks(main, parser.parse_args().ranks, device="cpu")
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
