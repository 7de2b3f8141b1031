"""A step that differs from all those before it, and has no audit, is still exact."""

import copy

import pytest
import torch
from support import (
    F64,
    assert_matches,
    batches_of,
    mlp,
    mse,
    plain,
    rows,
    run,
    training,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from torchmetrics import MeanMetric

import ddpfn
from ddpfn.testing import simulate

SIZE, STEPS = 6, 20
#: Each follows a step that had no audit, and has none itself.
ODD_STEPS = 11, 14


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spare = mlp(), nn.Linear(4, 2).double()

    def forward(self, x):
        return self.body(x)


def marked(odd_rows, last=SIZE):
    """Inputs, classes, and a mark on these rows of the odd steps."""
    count = SIZE * (STEPS - 1) + last
    marks = torch.zeros(count, dtype=torch.bool)
    marks[[SIZE * step + row for step in ODD_STEPS for row in odd_rows]] = True
    return TensorDataset(torch.randn(count, 4, dtype=F64), torch.randint(2, (count,)), marks)


def ignoring(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1].masked_fill(batch[2], -100))


def selecting(model, batch):
    return model(batch[0])[~batch[2]].square().mean()


def routing(model, batch):
    x, y, marks = batch
    return F.cross_entropy(model(x) + (marks[:, None] * model.spare(x) if marks.any() else 0), y)


def gathering(model, batch):
    x, y, marks = batch
    out = model(x)
    if marks.any():
        out = out - ddpfn.all_gather(out).mean(0)
    return F.cross_entropy(out, y)


def scaling_in_a_hook(model, batch):
    loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.register_hook(lambda grad: grad.mul_(0.5))
    return loss


def adding_a_task(model, batch):
    out = model(batch[0])
    losses = [out[:, 0].square().mean(), *([out[:, 1].abs().mean()] if batch[2].any() else [])]
    return torch.stack(losses).mean() if len(losses) > 1 else losses[0]


EVERY_ROW = range(SIZE)
CASES = {
    "the last rank counts less": (ignoring, [5], SIZE),
    "the first rank counts nothing": (ignoring, [0, 1, 2], SIZE),
    "fewer rows are selected": (selecting, [0], SIZE),
    "one rank uses another layer": (routing, [5], SIZE),
    "every rank uses another layer": (routing, EVERY_ROW, SIZE),
    "a collective appears": (gathering, EVERY_ROW, SIZE),
    "the mean becomes one of two losses": (adding_a_task, EVERY_ROW, SIZE),
    "a hook writes to the gradient": (scaling_in_a_hook, [], SIZE),
    "the last batch shortens one share": (ignoring, [], 5),
    "the last batch leaves a rank empty": (ignoring, [], 1),
}


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("case", CASES)
def test_a_step_that_differs_is_exact(case, world):
    (loss, odd_rows, last), model, losses = CASES[case], Forked(), []
    data = marked(odd_rows, last)
    result = simulate(training(model, data, SIZE, loss=loss), world)
    assert_matches(result.state, plain(model, batches_of(data, SIZE), loss, losses=losses))
    assert [row["loss"] for row in result.history] == pytest.approx(losses, abs=1e-9)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize("loss", [ignoring, routing])
def test_a_step_that_differs_on_one_real_rank(loss, backend):
    model, data = Forked(), marked([5], last=1)
    result = run(training(model, data, SIZE, loss=loss), 3, backend=backend)
    assert_matches(result.state, plain(model, batches_of(data, SIZE), loss))


def test_a_mean_from_another_branch_on_one_rank_is_exact():
    def guarded(model, batch):
        errors, kept = model(batch[0])[:, 0].square(), ~batch[2]
        return errors[kept].mean() if kept.any() else (errors * 0).mean()

    model, data = Forked(), marked([3, 4, 5])
    state = simulate(training(model, data, SIZE, loss=guarded), 2).state
    assert_matches(state, plain(model, batches_of(data, SIZE), guarded))


@pytest.mark.parametrize(
    "last", [mse, lambda model, b: F.cross_entropy(model(b[0]), b[1].argmax(1))]
)
def test_a_checkpointed_loss_runs_as_often_as_in_plain_torch(last):
    def loss(model, batch):
        return checkpoint(last, model, batch, use_reentrant=False)

    model, data = mlp(nn.BatchNorm1d(6)), rows(30)
    result = simulate(training(model, data, SIZE, loss=loss), 1)
    assert_matches(result.state, plain(model, batches_of(data, SIZE), loss))


def test_the_loss_is_called_once_in_a_step_that_differs():
    def loss(model, batch):
        calls.append(ddpfn.rank())
        return ignoring(model, batch)

    calls = []
    simulate(training(Forked(), marked([5]), SIZE, ddpfn.with_audit(False), loss=loss), 2)
    assert calls.count(0) == calls.count(1) == STEPS


def torchmetric(x):
    (metric := MeanMetric().set_dtype(F64)).update(x)
    return metric


@pytest.mark.parametrize(
    "metric", [lambda x: x.mean(), lambda x: ddpfn.Mean(x.sum(), len(x)), torchmetric]
)
def test_a_metric_may_appear_late(metric):
    def loss(model, batch):
        x, y, marks = batch
        return F.cross_entropy(model(x), y), {"x": metric(x[:, 0])} if marks.any() else {}

    model, data = Forked(), marked(EVERY_ROW)
    result = simulate(training(model, data, SIZE, loss=loss), 4)
    x, _, marks = data[:]
    assert result.metrics["x"] == pytest.approx(x[marks, 0].mean().item(), abs=1e-6)
    assert_matches(result.state, plain(model, batches_of(data, SIZE), lambda *a: loss(*a)[0]))


def test_a_late_backward_inside_the_loss_is_refused():
    def loss(model, batch):
        value = F.cross_entropy(model(batch[0]), batch[1])
        if batch[2].any():
            value.backward(retain_graph=True)
        return value

    with pytest.raises(RuntimeError, match="called backward"):
        simulate(training(Forked(), marked(EVERY_ROW), SIZE, loss=loss), 2)


def test_buffers_follow_every_step():
    model, data = mlp(nn.BatchNorm1d(6)), rows(SIZE * STEPS)
    assert_matches(
        simulate(training(model, data, SIZE), 1).state, plain(model, batches_of(data, SIZE))
    )


def test_gradients_that_a_step_keeps_are_not_used_again():
    def step(state, batch):
        state, grads, metrics = ddpfn.grad(mse)(state, batch)
        kept.append((grads, copy.deepcopy(grads)))
        return state.apply_gradients(grads), metrics

    def keeping(update):
        def wrapped(state, grads):
            kept.append((grads, copy.deepcopy(grads)))
            return update(state, grads)

        return wrapped

    kept, built_in = [], training(mlp(), rows(SIZE * STEPS), SIZE)
    simulate(ddpfn.compose(built_in, ddpfn.with_update(keeping)), 2)
    data = ddpfn.with_sharded_sampler(rows(SIZE * STEPS), SIZE)
    simulate(ddpfn.compose(step, ddpfn.with_state(simulate(built_in, 1).state), data), 2)
    assert len(kept) == 4 * STEPS
    assert all(torch.equal(now[name], then[name]) for now, then in kept for name in then)


@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_fused_adam_follows_its_schedule_over_many_steps(layout, clip):
    def parts(model):
        groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.01, fused=True)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2))
    model = model.to(F64, memory_format=layout)
    data = TensorDataset(torch.randn(119, 2, 3, 3, dtype=F64), torch.randn(119, 2, dtype=F64))
    step = ddpfn.compose(
        ddpfn.train_step(mse, max_grad_norm=clip),
        ddpfn.with_state(ddpfn.TrainState.create(*parts(model))),
        ddpfn.with_sharded_sampler(data, SIZE),
    )
    model, optimizer, scheduler = parts(model)
    for batch in batches_of(data, SIZE):
        optimizer.zero_grad()
        mse(model, batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        scheduler.step()
    assert_matches(run(step, 2).state, model)
