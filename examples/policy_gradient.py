"""PPO: the present weights play the next batch, and several updates follow on it.

An agent on a line is rewarded for staying near the origin.
"""

import argparse

import torch
from torch import nn
from torch.distributions import Normal

import ddpfn

ROUNDS, EPISODES, LENGTH, UPDATES = 12, 31, 6, 4


def agent():
    def network():
        return nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(-2))

    torch.manual_seed(0)
    model = nn.ModuleDict({"actor": network(), "critic": network()})
    return model, [torch.optim.Adam(part.parameters(), lr=0.02) for part in model.values()]


@torch.no_grad()
def play(model, number, episodes):
    """Some episodes of one round. Each has the same luck whichever rank plays it."""
    luck = torch.randn(EPISODES, LENGTH + 1, generator=torch.Generator().manual_seed(number))
    place, *noise = luck[episodes].unbind(1)
    steps = []
    for time, wobble in enumerate(noise):
        seen = torch.stack([place, torch.full_like(place, time / LENGTH)], 1)
        policy = Normal(model.actor(seen), 0.3)
        action = policy.mean + 0.3 * wobble
        place = place + action
        steps.append((seen, action, policy.log_prob(action), -place.abs()))
    seen, action, log_p, reward = (torch.stack(column, 1) for column in zip(*steps, strict=True))
    returns = reward.flip(1).cumsum(1).flip(1)
    return seen, action, log_p, returns, returns - model.critic(seen)


def loss_fn(model, batch):
    seen, action, old_log_p, returns, advantage = batch
    # This looks across the episodes of all ranks, and is still written as for one process.
    advantage = (advantage - advantage.mean()) / advantage.std()
    ratio = (Normal(model.actor(seen), 0.3).log_prob(action) - old_log_p).exp()
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    return (model.critic(seen) - returns).square().mean() - gain, {"return": returns[:, 0].mean()}


def main():
    state = ddpfn.TrainState.create(*agent())
    train = ddpfn.compose(ddpfn.train_step(loss_fn), ddpfn.with_allreduce_metrics())
    mine = slice(ddpfn.rank(), None, ddpfn.world_size())
    for number in range(ROUNDS):
        batch = play(state.to_module().cpu(), number, mine)
        for _ in range(UPDATES):
            state, metrics = train(state, batch)
        if ddpfn.rank() == 0 and number in (0, ROUNDS - 1):
            print(f"An episode costs {-metrics['return'].compute():.2f}.")
    return state


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, default=2)
state = ddpfn.on_ranks(main, parser.parse_args().ranks, device="cpu")
