"""A scheduler runs the user's code as one process does, even when its update is put off."""

import pytest
import torch
from support import assert_matches, batches_of, close, mlp, mse, rows, run, two_lines
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

import ddpfn

DATA = rows(23)
VIRTUAL = ddpfn.with_virtual_ranks(4)


def parts(schedule):
    """The processes would share the one large weight."""
    model = mlp(nn.Linear(6, 401), nn.Linear(401, 397), nn.Linear(397, 6))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    return model, optimizer, schedule(optimizer, model)


def on_two_ranks(step, made, *more):
    state = ddpfn.with_state(ddpfn.TrainState.create(*made))
    return run(ddpfn.compose(step, state, ddpfn.with_sharded_sampler(DATA, 5), *more), 2).state


def by_hand(model, optimizer, scheduler, steps=5, after=lambda: None):
    for batch in batches_of(DATA, 5)[:steps]:
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        scheduler.step()
        after()
    return model


class Restart(LRScheduler):
    def get_lr(self):
        for slots in self.optimizer.state.values() if self.last_epoch == 2 else ():
            slots["exp_avg"].mul_(0.5)
        return self.base_lrs


class ByNorm(LRScheduler):
    def get_lr(self):
        return [1e-3 * self.optimizer.param_groups[0]["params"][2].detach().norm().item()]


class Reader:
    def __init__(self, model):
        self.model = model

    def factor(self, _):
        return self.model[2].weight.detach().norm().item() / 10


SCHEDULES = {
    "changes the moments": lambda optimizer, _: Restart(optimizer),
    "reads the weights": lambda optimizer, _: ByNorm(optimizer),
    "its lambda does": lambda optimizer, model: LambdaLR(optimizer, Reader(model).factor),
}
STEPS = {
    "built in": (ddpfn.train_step(mse), []),
    "own": (two_lines, []),
    "virtual ranks": (ddpfn.train_step(mse), [VIRTUAL]),
}


@pytest.mark.parametrize(("step", "more"), STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_scheduler_finds_the_new_weights_and_moments(schedule, step, more):
    model, optimizer, _ = made = parts(schedule)
    state = on_two_ranks(step, made, *more)
    assert_matches(state, by_hand(*made))
    close(state.opt_state["slots"]["2.weight"], optimizer.state[model[2].weight])


def test_a_lambda_runs_before_the_rest_of_the_step():
    def count():
        seen["rows"] += 5

    def step(state, batch):
        result = two_lines(state, batch)
        count()
        return result

    seen = {"rows": 1}
    made = parts(lambda optimizer, _: LambdaLR(optimizer, lambda _: seen["rows"] / 20))
    assert_matches(on_two_ranks(step, made), by_hand(*made, after=count))


def test_a_lambda_runs_on_every_virtual_rank():
    def factor(step):
        return 0.9**step * float(ddpfn.all_sum(torch.ones(()))) / ddpfn.world_size()

    made = parts(lambda optimizer, _: LambdaLR(optimizer, factor))
    assert_matches(on_two_ranks(ddpfn.train_step(mse), made, VIRTUAL), by_hand(*made))


def test_a_step_may_catch_the_end_of_its_schedule():
    def step(state, batch):
        try:
            return two_lines(state, batch)
        except ValueError:
            return state, {}

    made = parts(lambda optimizer, _: OneCycleLR(optimizer, 0.01, total_steps=3, pct_start=0.5))
    assert_matches(on_two_ranks(step, made), by_hand(*made, steps=3))


@pytest.mark.filterwarnings("error")
def test_an_initial_rate_that_is_set_by_hand_is_no_sign_of_a_scheduler():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), lr=0.1)
    optimizer.param_groups[0]["initial_lr"] = 0.1
    assert ddpfn.TrainState.create(model, optimizer).opt_state["groups"][0]["initial_lr"] == 0.1
