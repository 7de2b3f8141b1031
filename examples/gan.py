"""A GAN: one state holds two models, each with its optimizer, and a step updates them in turn."""

import torch
from torch import nn
from torch.nn import functional as F

import ddpfn

CENTRE = torch.tensor([2.0, -1.0])


class Points(torch.utils.data.Dataset):
    """The noise is drawn with the row, not in the loss, so it is the same at any world size."""

    def __len__(self):
        return 6400

    def __getitem__(self, index):
        return {"real": CENTRE + 0.3 * torch.randn(2), "noise": torch.randn(4)}


def create(inputs, outputs, lr):
    model = nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))
    optimizer = torch.optim.Adam(model.parameters(), lr, betas=(0.5, 0.99))
    return ddpfn.TrainState.create(model, optimizer)


def step(state, batch):
    # A loss trains the model that it is given. The other model is a plain, frozen copy.
    generator = state["generator"].to_module().requires_grad_(False)

    def critic_loss(critic, batch):
        fake = generator(batch["noise"])
        return (F.softplus(-critic(batch["real"])) + F.softplus(critic(fake))).mean()

    new_critic, critic_metrics = ddpfn.train_step(critic_loss)(state["critic"], batch)
    critic = new_critic.to_module().requires_grad_(False)

    def generator_loss(generator, batch):
        return F.softplus(-critic(generator(batch["noise"]))).mean()

    new_generator, generator_metrics = ddpfn.train_step(generator_loss)(state["generator"], batch)
    metrics = {"critic": critic_metrics["loss"], "generator": generator_metrics["loss"]}
    return {"generator": new_generator, "critic": new_critic}, metrics


torch.manual_seed(0)
train = ddpfn.compose(
    step,
    ddpfn.with_state({"generator": create(4, 2, 2e-3), "critic": create(2, 1, 1e-2)}),
    ddpfn.with_sharded_sampler(Points(), 64, epochs=3),
)
result = ddpfn.run_distributed(train, world_size=2, device="cpu")
with torch.no_grad():
    made = result.state["generator"].to_module()(torch.randn(1000, 4))
print(f"The generated points' mean is {(made.mean(0) - CENTRE).norm():.2f} from the real one.")
