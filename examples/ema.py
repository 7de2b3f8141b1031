"""A transform of your own: an exponential moving average of the weights, kept in the state."""

import torch
from torch import nn
from torch.nn import functional as F

import ddpfn


def with_ema(decay):
    def transform(step):
        def averaged(state, batch):
            state, metrics = step(state, batch)
            old = state.extras.get("ema", state.params)
            ema = {name: old[name].lerp(p, 1 - decay) for name, p in state.params.items()}
            # In extras it is saved in checkpoints, and checked to be equal on all ranks.
            return state.replace(extras={**state.extras, "ema": ema}), metrics

        return averaged

    return transform


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


torch.manual_seed(0)
inputs = torch.randn(1000, 8)
clean = inputs.sum(1, keepdim=True)
noisy = torch.utils.data.TensorDataset(inputs, clean + torch.randn(1000, 1))
model = nn.Linear(8, 1)
train = ddpfn.compose(
    ddpfn.train_step(loss_fn),
    with_ema(0.95),
    ddpfn.with_state(ddpfn.TrainState.create(model, torch.optim.SGD(model.parameters(), lr=0.2))),
    ddpfn.with_sharded_sampler(noisy, 10, epochs=2),
)
state = ddpfn.run_distributed(train, world_size=2, device="cpu").state
for name, params in (("last", state.params), ("averaged", state.extras["ema"])):
    error = loss_fn(state.replace(params=params).to_module(), (inputs, clean))
    print(f"Error of the {name} weights: {error:.3f}")
