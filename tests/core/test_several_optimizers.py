"""Several optimizers on one model give what they give in plain PyTorch."""

import copy
import functools

import pytest
import torch
from support import (
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    per_block,
    report,
    rows,
    run,
    sequences,
    token_mean,
    two_lines,
    validating,
)
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau, StepLR

import ddpfn
from ddpfn.testing import simulate

BATCHES = batches_of(rows(23), 7)


def split(model, first, second):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    return [first(matrices), second([p for p in model.parameters() if p.ndim != 2])]


def scheduled(model, first=functools.partial(optim.Muon, lr=0.02)):  # noqa: B008
    both = split(model, first, functools.partial(optim.AdamW, lr=0.01))
    return both, [StepLR(both[0], 2, 0.5), ExponentialLR(both[1], 0.9)]


def plain(model, make, batches, loss=mse, clip=None):
    optimizers, schedulers = make(model := copy.deepcopy(model))
    for batch in batches:
        model.zero_grad()
        loss(model, batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for one in (*optimizers, *schedulers):
            one.step()
    return model


def training(model, make, *transforms, step=None, data=None, **options):
    return ddpfn.compose(
        step or ddpfn.train_step(mse),
        ddpfn.with_state(ddpfn.TrainState.create(model, *make(model))),
        ddpfn.with_sharded_sampler(data or rows(23), 7, **options),
        *transforms,
    )


@pytest.mark.parametrize("step", [ddpfn.train_step(mse), two_lines])
@pytest.mark.parametrize("runner", [run, simulate])
def test_muon_with_adamw_and_a_schedule_for_each(runner, step):
    state = runner(training(model := mlp(), scheduled, step=step), 3).state
    assert_matches(state, plain(model, scheduled, BATCHES))
    assert "Muon and AdamW" in repr(state)


def test_clipping_logging_a_best_state_and_a_resume(tmp_path):
    model, log = mlp(), []
    for world, steps in ((2, 3), (3, 8)):
        step = training(
            model,
            scheduled,
            ddpfn.with_checkpoints(tmp_path, every=2),
            ddpfn.with_logging(log.append, optimizer=True),
            validating(mse, rows(23)),
            ddpfn.with_best_state(),
            step=ddpfn.train_step(mse, max_grad_norm=0.3),
            steps=steps,
        )
        result = simulate(step, world)
    reference = plain(model, scheduled, BATCHES * 2, clip=0.3)
    assert_matches(result.state, reference)
    assert_matches(result.best_state, reference)
    close([row["lr"] for row in log], [0.02 * 0.5 ** (n // 2) for n in range(8)])
    close([row["lr_1"] for row in log], [0.01 * 0.9**n for n in range(8)])
    close(ddpfn.load_weights(tmp_path, mlp()).state_dict(), reference.state_dict())
    other = functools.partial(scheduled, first=optim.SGD)
    with pytest.raises(ValueError, match="Muon and AdamW"):
        simulate(training(model, other, ddpfn.with_checkpoints(tmp_path, every=2), steps=9), 2)


def zero(module, optimizer):
    return DDP(module), [ZeroRedundancyOptimizer(one.param_groups, type(one)) for one in optimizer]


def half_zero(module, optimizer):
    return DDP(module), [optimizer[0], zero(module, optimizer[1:])[1][0]]


@pytest.mark.parametrize("wrapper", [DDP, per_block, zero, half_zero])
def test_wrappers(wrapper, tmp_path):
    first = {half_zero: optim.Adafactor, per_block: optim.RMSprop}.get(wrapper, optim.Muon)
    model, make = mlp(), functools.partial(scheduled, first=first)
    extra = ddpfn.wrap_with(wrapper), ddpfn.with_checkpoints(tmp_path, every=9)
    run(training(model, make, *extra, steps=2), 2)
    assert_matches(run(training(model, make, *extra), 3).state, plain(model, make, BATCHES))


def test_a_wrapper_that_expects_one_optimizer_is_told_of_the_list():
    wrap = ddpfn.wrap_with(lambda module, optimizer: (module, optimizer.param_groups))
    with pytest.raises(AttributeError) as caught:
        run(training(mlp(), scheduled, wrap), 1)
    assert "`optimizer` is a list" in report(caught.value)


def test_an_update_steps_only_the_optimizers_that_have_a_gradient():
    def by_layer(model):
        both = [optim.Adam(model[0].parameters(), 0.1), optim.SGD(model[2].parameters(), 0.1, 0.9)]
        return both, [ExponentialLR(one, 0.5) for one in both]

    def step(state, batch):
        return ddpfn.train_step(mse, wrt="0" if state.step % 3 else "2")(state, batch)

    state = simulate(training(model := mlp(), by_layer, step=step, epochs=2), 2).state
    optimizers, schedulers = by_layer(model)
    for number, batch in enumerate(BATCHES * 2):
        model.zero_grad()
        mse(model, batch).backward()
        optimizers[number % 3 == 0].step()
        schedulers[number % 3 == 0].step()
    assert_matches(state, model)


def test_sparse_and_dense_adam():
    def make(model):
        return [optim.SparseAdam(model[0].parameters()), optim.Adam(model[1].parameters())], []

    model, data = sequences([3, 40, 0, 7, 9] * 2)
    model[0].sparse = True
    state = simulate(training(model, make, step=ddpfn.train_step(token_mean), data=data), 3).state
    assert_matches(state, plain(model, make, batches_of(data, 7), token_mean))


class Counting(optim.SGD):
    """It keeps numbers under no parameter, by names that another optimizer may have too."""

    def __init__(self, params, by):
        super().__init__(params, lr=0.1)
        self.by, self.total = by, 0

    def step(self):
        self.total += self.by
        self.state["count"] = self.state.get("count", 0) + self.by
        self.param_groups[0]["lr"] = 1 / (self.total + self.state["count"])
        super().step()


def test_each_keeps_its_own_attributes_through_a_resume_and_torch_save(tmp_path):
    def make(model):
        return split(model, lambda ps: Counting(ps, 2), lambda ps: Counting(ps, 3)), []

    model, saving = mlp(), ddpfn.with_checkpoints(tmp_path / "saved", every=1)
    simulate(training(model, make, saving, steps=2), 2)
    torch.save(simulate(training(model, make, saving, steps=3), 3).state, tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=False)
    assert_matches(ddpfn.train_step(mse)(state, BATCHES[3])[0], plain(model, make, BATCHES))


def test_hyperparameters_are_set_through_all_the_groups():
    state = ddpfn.TrainState.create(model := mlp(), *scheduled(model))
    groups = state.with_hyperparameters(lr=3.0).with_hyperparameters(lr=4.0, group=1).opt_state
    assert [group["lr"] for group in groups["groups"]] == [3, 4]


def test_what_is_refused():
    model = mlp()
    with pytest.raises(ValueError, match=r"'0\.weight' is in two optimizers, SGD and Adam"):
        ddpfn.TrainState.create(
            model, [optim.SGD(model.parameters()), optim.Adam([model[0].weight])]
        )
    both, schedulers = scheduled(model)
    with pytest.raises(ValueError, match="belongs to another optimizer"):
        ddpfn.TrainState.create(model, both[:1], schedulers)
    with pytest.raises(ValueError, match="of one kind"):
        ddpfn.TrainState.create(model, both, [schedulers[0], ReduceLROnPlateau(both[1])])
    with pytest.warns(UserWarning, match="has had a scheduler"):
        ddpfn.TrainState.create(model, both, schedulers[0])


@pytest.mark.parametrize("runner", [run, simulate])
def test_a_distributed_muon_is_named_and_its_plain_version_works(runner):
    import muon

    def loss(model, batch):
        return model(batch[0]).square().mean()

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
    step = ddpfn.train_step(loss)
    with pytest.raises(Exception, match=r"^Muon shares its work.*SingleDeviceMuon"):
        runner(training(model, functools.partial(scheduled, first=muon.Muon), step=step), 2)
    make = functools.partial(scheduled, first=muon.SingleDeviceMuon)
    state = runner(training(model, make, step=step), 2).state
    assert_matches(state, plain(model, make, BATCHES, loss))
