"""Clip each row's gradient, with torch.func.vmap, on a state that is a plain dict of tensors."""

import torch
from torch import nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn import functional as F

import ddpfn

LR, MAX_NORM = 0.5, 1.0

torch.manual_seed(0)
inputs = torch.randn(500, 8)
data = torch.utils.data.TensorDataset(inputs, (inputs.sum(1) > 0).long())
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def row_loss(params, x, y):
    return F.cross_entropy(functional_call(model, params, x), y)


def step(params, batch):
    x, y = batch
    totals, losses = {name: torch.zeros_like(p) for name, p in params.items()}, x.new_zeros(0)
    if len(x):  # A rank may have no rows. It must still reach the all_sum.
        grads, losses = vmap(grad_and_value(row_loss), (None, 0, 0))(params, x, y)
        norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
        factors = (MAX_NORM / norms).clamp(max=1)
        totals = {name: torch.tensordot(factors, g, 1) for name, g in grads.items()}
    # Sum first and divide last, since ranks' shares differ in size.
    totals, rows = ddpfn.all_sum((totals, len(x)))
    params = {name: p - LR * totals[name] / rows for name, p in params.items()}
    return params, {"loss": ddpfn.Mean.of(losses)}


train = ddpfn.compose(
    step,
    ddpfn.with_state(dict(model.state_dict())),
    ddpfn.with_sharded_sampler(data, 33, epochs=3, shuffle=True),
)
result = ddpfn.run_distributed(train, world_size=2, device="cpu")
print("Loss by epoch:", *(f"{epoch['loss']:.3f}" for epoch in result.epochs))
