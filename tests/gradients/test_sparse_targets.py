"""Losses whose targets are so few that some slices, or the audited rows, have none."""

import pytest
import torch
from support import F64, assert_matches, close, plain, training
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import ddpfn
from ddpfn.testing import simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
SPLITS = [(1, 1), (2, 1), (1, 2), (3, 2)]


def rows(model, batch):
    return model(batch[0]).square().sum(1)


def train(loss, marks, world, micro):
    """The result, and plain PyTorch's model and losses, for batches of 8 rows."""
    torch.manual_seed(0)
    marks, model, losses = torch.tensor(marks, dtype=F64), nn.Linear(4, 3).to(F64), []
    data = TensorDataset(torch.randn(len(marks), 4, dtype=F64), marks)
    expected = plain(model, DataLoader(data, 8), loss, losses=losses)
    step = training(model, data, 8, ddpfn.with_no_sync(micro), loss=loss)
    return simulate(step, world), expected, losses


def assert_exact(loss, marks):
    for split in SPLITS:
        result, expected, losses = train(loss, marks, *split)
        assert_matches(result.state, expected)
        close([row["loss"] for row in result.history], losses)


GUARDS = {
    "clamp": lambda count: count.clamp(min=1),
    "plus one": lambda count: count + 1,
    "max": lambda count: max(count, 1),
    "max, the other way": lambda count: max(1, count),
}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize(
    "marks",
    [[0] * 8, [1] * 4 + [0] * 4, [0.2] * 8, [0] * 8 + [1, 1, 0, 1] + [0] * 4],
    ids=["none", "half", "soft", "late"],
)
def test_rows_without_positives_still_add_to_a_focal_loss(guard, marks):
    assert_exact(lambda m, b: rows(m, b).sum() / GUARDS[guard](b[1].sum()), marks)


def test_a_count_from_all_sum_may_be_zero():
    assert_exact(lambda m, b: rows(m, b).mean() / ddpfn.all_sum(b[1].sum()).clamp(min=1), [0] * 8)


def chosen(m, b):
    count = b[1].sum()
    return torch.where(count > 0, (rows(m, b) * b[1]).sum() / count.clamp(min=1), 0.0)


HIDDEN_COUNTS = {
    "where": chosen,
    "nan_to_num": lambda m, b: rows(m, b)[b[1] > 0].mean().nan_to_num(),
    "divided first": lambda m, b: (rows(m, b) * b[1] / b[1].sum().clamp(min=1)).sum(),
}
SPARSE = [1, 0, 0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize("name", HIDDEN_COUNTS)
@pytest.mark.parametrize("marks", [SPARSE, [0] * 5 + [1, 0, 0], [0] * 16 + SPARSE])
def test_a_mean_over_one_target_is_not_taken_for_a_sum(name, marks):
    assert_exact(lambda m, b: HIDDEN_COUNTS[name](m, b) + rows(m, b).mean(), marks)


@pytest.mark.parametrize("marks", [SPARSE, [0] * 16 + SPARSE])
def test_a_sum_over_one_target_is_a_sum(marks):
    assert_exact(lambda m, b: (rows(m, b) * b[1]).sum(), marks)


def test_a_loop_that_skips_a_head_is_exact():
    def heads(m, b):
        out, kept = m(b[0]).square(), b[1] > 0
        return sum(out[kept[:, n], n].mean() for n in range(2) if kept[:, n].any())

    assert_exact(heads, [[1, 1]] * 4 + [[0, 1]] * 4)


def test_a_term_that_is_switched_on_later_is_audited_then():
    def warming_up(m, b):
        return rows(m, b).mean() + b[1][0].item() * m(b[0]).var(0, correction=0).mean()

    assert_exact(warming_up, [0] * 16 + [1] * 8)


@pytest.mark.parametrize("reductions", [("mean", "sum"), ("sum", "mean")])
def test_a_call_may_change_its_reduction_between_audits(reductions):
    def changing(m, b):
        return F.mse_loss(m(b[0]), b[0][:, :3], reduction=reductions[int(b[1][0])])

    assert_exact(changing, [0] * 16 + [1] * 16)


def test_a_count_that_starts_at_zero_is_still_added_up():
    def counting(m, b):
        return rows(m, b).mean(), {"found": (b[1] > 0).sum().item()}

    marks = torch.tensor([0] * 16 + [1, 1, 0, 1, 1, 0, 1, 0])
    data = TensorDataset(torch.ones(24, 4), marks)
    result = simulate(training(nn.Linear(4, 3), data, 8, loss=counting), 2)
    assert [row["found"] for row in result.history] == [0, 0, 5]


def test_an_epoch_weights_its_steps_alike_at_any_split():
    def loss(m, b):
        return rows(m, b) @ b[1] / b[1].sum()

    values = [train(loss, [0.1] * 8 + [1] * 8, *split)[0].metrics["loss"] for split in SPLITS[:3]]
    close(values, [sum(train(loss, [0.1] * 8 + [1] * 8, 1, 1)[2]) / 2] * 3)


THRESHOLDS = {
    "clamp": lambda mean: mean.clamp(min=0.01),
    "relu": lambda mean: F.relu(mean - 0.01),
    "abs": lambda mean: (mean - 0.01).abs(),
    "maximum": lambda mean: torch.maximum(torch.tensor(0.01), mean),
    "where": lambda mean: torch.where(mean > 0.01, mean, 0.01),
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_a_threshold_on_a_mean_is_exact_at_the_step_where_it_matters(name):
    def free_bits(m, b):
        return THRESHOLDS[name](((rows(m, b) + 1) * b[1]).mean())

    assert_exact(free_bits, [1] * 16 + [0] * 8)
    assert_exact(free_bits, [1] * 20 + [0] * 4)  # The third step has no audit.


def padded(loss, lengths, padding=0):
    def collate(samples):
        return pad_sequence(samples, batch_first=True, padding_value=padding)

    model = nn.Embedding(3, 3).to(F64)
    data = [torch.ones(length, dtype=torch.long) for length in lengths]
    state = simulate(training(model, data, 4, loss=loss, collate_fn=collate), 2).state
    return state, plain(model, DataLoader(data, 4, collate_fn=collate), loss)


def next_token(m, b):
    return F.cross_entropy(m(b.clamp(min=0))[:, :-1].flatten(0, 1), b[:, 1:].flatten())


@pytest.mark.parametrize(
    "loss", [lambda m, b: m(b).square().mean(), lambda m, b: m(b).flatten(0, 1).mean(), next_token]
)
def test_a_mean_over_each_ranks_own_padding_is_exact(loss):
    assert_matches(*padded(loss, [2, 3, 4, 6] * 3))


def test_masked_padding_is_exact_when_a_ranks_rows_happen_to_be_of_one_length():
    assert_matches(*padded(next_token, [3, 3, 6, 6, 2, 3, 4, 6] + [3, 3, 6, 6] * 4, -100))
