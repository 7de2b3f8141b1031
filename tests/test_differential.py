"""Seeded mixes of features, each against plain PyTorch. Its weights are over 1 MB."""

import contextlib
import copy
import functools
import random

import attrs
import pytest
import torch
from support import Crash, assert_matches, batches_of, close, mlp, mse, rows, run, validating
from torch import nn

import ddpfn
from ddpfn.testing import simulate

DATA, HELD_OUT = rows(23), rows(7)
#: The last batch of an epoch has one row, so some shares are empty.
SIZE, EPOCHS, STEPS = 11, 3, 9
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.002),
    "fused AdamW": functools.partial(torch.optim.AdamW, lr=0.002, fused=True),
}


@attrs.frozen
class Mix:
    optimizer: str
    step: str
    hook: str
    scheduler: bool
    clip: float | None
    frozen_base: bool
    best_state: bool
    micro_batches: int
    virtual_ranks: int | None
    processes: bool
    #: The world size of each run, and how and after which step each but the last one ends.
    worlds: list[int]
    ends: list[tuple[str, int]]

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        stops = sorted(draw.sample(range(1, STEPS), draw.randrange(3)))
        steps = "built-in", "own", "donating", "with_update", "keeping", "rejecting", "EMA"
        return cls(
            optimizer=draw.choice(list(OPTIMIZERS)),
            step=steps[seed % len(steps)],
            hook=draw.choice(["none", "keeping", "shrinking"]),
            scheduler=draw.random() < 0.5,
            clip=draw.choice([None, 0.3]),
            frozen_base=draw.random() < 0.4,
            best_state=draw.random() < 0.5,
            micro_batches=draw.choice([1, 1, 3]),
            virtual_ranks=draw.choice([None, None, 4]),
            processes=draw.random() < 0.5,
            worlds=[draw.randint(1, 3) for _ in range(len(stops) + 1)],
            ends=[(draw.choice(["steps", "an error"]), stop) for stop in stops],
        )

    def parts(self):
        torch.manual_seed(0)
        model = mlp(*map(nn.Linear, (6, 401, 397, 403), (401, 397, 403, 6)))
        model[:3].requires_grad_(not self.frozen_base)
        optimizer = OPTIMIZERS[self.optimizer](p for p in model.parameters() if p.requires_grad)
        falling = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7) if self.scheduler else None
        return model, optimizer, falling


def by_hand(mix):
    """The last model, the best one, the EMA of the last weight, and each step's loss."""
    (model, optimizer, scheduler), losses, best, least = mix.parts(), [], None, torch.inf
    average = model[3].weight.detach().clone()
    for number, batch in enumerate(batches_of(DATA, SIZE, EPOCHS), 1):
        optimizer.zero_grad()
        losses.append((loss := mse(model, batch)).item())
        loss.backward()
        if mix.clip:
            nn.utils.clip_grad_norm_(model.parameters(), mix.clip)
        if not (mix.step == "rejecting" and number % 4 == 2):
            optimizer.step()
            scheduler and scheduler.step()
        average.lerp_(model[3].weight.detach(), 0.5)
        held_out = mse(model, HELD_OUT[:]).item()
        if mix.hook == "shrinking" and number % 2 == 0:
            model[3].weight.data.mul_(0.9)
        if number % 3 == 0 and held_out < least:
            best, least = copy.deepcopy(model), held_out
    return model, best, average, losses


def job(mix, folder, how=None, stop=None):
    kept = {}

    def keep(state):
        """Each rank holds on to two states, and checks that they stay as they were."""
        mine = kept.setdefault(ddpfn.rank(), [])
        for old, params, slots in mine:
            close((old.params, old.opt_state["slots"]), (params, slots), 0)
        mine[:] = [*mine[-1:], (state, *copy.deepcopy((state.params, state.opt_state["slots"])))]

    def own(step):
        def stepping(state, batch):
            number = state.extras["calls"] + 1
            if mix.step == "keeping":
                keep(state)
            new, metrics = step(state, batch)
            new = state if mix.step == "rejecting" and number % 4 == 2 else new
            extras = {**new.extras, "calls": number}
            if mix.step == "EMA":
                extras["average"] = extras["average"].lerp(new.params["3.weight"], 0.5)
            return new.replace(extras=extras), metrics

        return stepping

    def hook(state, moment):
        if mix.hook == "keeping":
            return keep(state)
        return state.replace(params=state.params | {"3.weight": state.params["3.weight"] * 0.9})

    def crash(state, moment):
        if moment.step == stop:
            raise Crash

    model, optimizer, scheduler = mix.parts()
    extras = {"calls": 0, "average": model[3].weight.detach().clone()}
    state = ddpfn.TrainState.create(model, optimizer, scheduler).replace(extras=extras)
    steps = stop if how == "steps" else None
    chosen = {
        own: mix.step not in ("built-in", "with_update"),
        ddpfn.with_donation(): mix.step == "donating",
        ddpfn.with_update(lambda update: lambda s, g: update(s, g)): mix.step == "with_update",
        ddpfn.with_hook(hook, every=2): mix.hook != "none",
        ddpfn.with_hook(crash, every=1): how == "an error",
        validating(mse, HELD_OUT): mix.best_state,
        ddpfn.with_best_state(): mix.best_state,
        ddpfn.with_virtual_ranks(mix.virtual_ranks or 1): mix.virtual_ranks,
        ddpfn.with_checkpoints(folder, every=4): mix.ends,
    }
    return ddpfn.compose(
        ddpfn.train_step(mse, max_grad_norm=mix.clip),
        ddpfn.with_no_sync(mix.micro_batches),
        ddpfn.with_state(state),
        ddpfn.with_sharded_sampler(DATA, SIZE, epochs=EPOCHS, steps=steps),
        *(transform for transform, wanted in chosen.items() if wanted),
    )


@pytest.mark.parametrize(
    "seed", [*range(28), *(pytest.param(n, marks=pytest.mark.slow) for n in range(28, 140))]
)
def test_a_mix_of_features_gives_what_plain_pytorch_gives(seed, tmp_path):
    print(mix := Mix.of(seed))
    runner = run if mix.processes else simulate
    for world, (how, stop) in zip(mix.worlds, mix.ends, strict=False):
        with pytest.raises(Crash) if how == "an error" else contextlib.nullcontext():
            runner(job(mix, tmp_path, how, stop), world)
    result = runner(job(mix, tmp_path), mix.worlds[-1])
    last, best, average, losses = by_hand(mix)
    assert_matches(result.state, last)
    close([row["loss"] for row in result.history], losses)
    if mix.best_state:
        assert_matches(result.best_state, best)
    if mix.step == "EMA":
        close(result.state.extras["average"], average)
