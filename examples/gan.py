"""A GAN with BatchNorm and spectral norm: one model, whose two parts a step updates in turn."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

import ddpfn

torch.manual_seed(0)
CENTRE = torch.tensor([2.0, -1.0])
# The noise comes with the row, and is not drawn in the loss, so it is the same at any world size.
data = torch.utils.data.StackDataset(
    real=CENTRE + 0.3 * torch.randn(6400, 2), noise=torch.randn(6400, 4)
)

generator = nn.Sequential(
    nn.Linear(4, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 2)
)
critic = nn.Sequential(spectral_norm(nn.Linear(2, 32)), nn.Tanh(), nn.Linear(32, 1))
gan = nn.ModuleDict({"generator": generator, "critic": critic})


def adam(gan):
    """An update moves only the parameters that it has a gradient for."""
    groups = [
        {"params": gan.generator.parameters(), "lr": 2e-3},
        {"params": gan.critic.parameters()},
    ]
    return torch.optim.Adam(groups, lr=1e-2, betas=(0.5, 0.99))


def critic_loss(gan, batch):
    fake = gan.generator(batch["noise"])
    return (F.softplus(-gan.critic(batch["real"])) + F.softplus(gan.critic(fake))).mean()


def generator_loss(gan, batch):
    return F.softplus(-gan.critic(gan.generator(batch["noise"]))).mean()


train_critic = ddpfn.train_step(critic_loss, wrt="critic")
train_generator = ddpfn.train_step(generator_loss, wrt="generator")


def step(state, batch):
    state, first = train_critic(state, batch)
    state, second = train_generator(state, batch)
    return state, {"critic": first["loss"], "generator": second["loss"]}


train = ddpfn.compose(
    step,
    ddpfn.with_state(ddpfn.TrainState.create(gan, adam(gan))),
    ddpfn.with_sharded_sampler(data, 64, epochs=3),
)
result = ddpfn.run_distributed(train, world_size=2, device="cpu")
with torch.no_grad():
    made = result.state.to_module().eval().generator(torch.randn(1000, 4))
print(f"The generated points' mean is {(made.mean(0) - CENTRE).norm():.2f} from the real one.")
