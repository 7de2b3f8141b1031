"""Losses whose fault shows only at some steps, on some rows, or on enough of them."""

import pytest
import torch
from support import F64, assert_matches, plain, run, training
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import ddpfn
from ddpfn.testing import simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
every_split = pytest.mark.parametrize("split", [(2, 1), (3, 2)], ids=str)


def randn(*shape):
    return torch.randn(shape, dtype=F64)


def numbered(steps, size=12):
    """Each row has the number of its step."""
    return TensorDataset(randn(steps * size, 4), torch.arange(steps * size) // size)


def contrast(features):
    return F.cross_entropy(features @ features.tanh().T, torch.arange(len(features)))


def assert_exact(model, loss, data, size, split, runner=simulate, **options):
    expected = plain(model, DataLoader(data, size, **options), loss)
    step = training(model, data, size, ddpfn.with_no_sync(split[1]), loss=loss, **options)
    assert_matches(runner(step, split[0]).state, expected)


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8, dtype=F64), nn.Linear(8, 3, dtype=F64)

    def forward(self, x, step=0):
        hidden = self.first(x).tanh()
        self.balance = hidden.mean(0).square().sum()
        return self.last(hidden - hidden.mean(0) if step >= 6 else hidden)


LATE = {
    "a term": lambda model, x, step: contrast(model(x)) + (model.balance if step >= 6 else 0),
    "a ramp": lambda model, x, step: contrast(model(x)) + max(0, step - 6) / 10 * model.balance,
    "a centre": lambda model, x, step: contrast(model(x, step)),
}


@every_split
@pytest.mark.parametrize("name", LATE)
def test_a_loss_across_rows_that_changes_its_form(name, split):
    def loss(model, batch):
        return LATE[name](model, batch[0], int(batch[1][0]))

    assert_exact(Keeping(), loss, numbered(9), 12, split)


@every_split
@pytest.mark.parametrize(
    "of_rows",
    [
        lambda out: out.square().sum(1).topk(min(40, len(out))).values.mean(),
        lambda out: out.square().mean() + (contrast(out) if len(out) >= 40 else 0),
    ],
)
def test_a_loss_that_looks_across_rows_once_it_has_enough(of_rows, split):
    assert_exact(
        Keeping(), lambda model, batch: of_rows(model(batch[0])), numbered(2, 60), 60, split
    )


@every_split
def test_padding_that_starts_between_audits(split):
    def collate(rows):
        return pad_sequence(rows, batch_first=True)

    def loss(model, batch):
        return model(batch)[:, -1].square().mean()

    data = [randn(4 if row < 72 else 2 + row % 12, 4) for row in range(108)]
    assert_exact(Keeping(), loss, data, 12, split, collate_fn=collate)


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(4, 3, batch_first=True, dtype=F64)

    def forward(self, x, lengths):
        out, _ = self.cell(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(out, batch_first=True)[0]


@every_split
def test_a_module_that_pads_its_output_to_its_longest_row(split):
    data = TensorDataset(randn(48, 6, 4), torch.tensor([6] * 24 + [3] * 6 + [6] * 18))
    assert_exact(Packing(), lambda model, batch: contrast(model(*batch).sum(1)), data, 12, split)


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.prototypes = nn.Linear(4, 8, dtype=F64), nn.Parameter(randn(3, 8))
        self.norms = nn.ModuleList(nn.BatchNorm1d(8, dtype=F64) for _ in range(2))

    def forward(self, x, domain):
        out = self.layer(x)
        for number, norm in enumerate(self.norms):
            if (mine := domain == number).any():
                out = out.index_put([mine], norm(out[mine]))
        return out


def selected(model, x, domain):
    return model.norms[0](model.layer(x[domain == 0])).sin().mean()


NORMALISED = {
    "a selection": selected,
    "a branch": lambda model, x, domain: (
        model.layer(x).square().mean() + (selected(model, x, domain) if 0 in domain else 0)
    ),
    "a layer for each domain": lambda model, x, domain: model(x, domain).sin().mean(),
    "prototypes": lambda model, x, domain: (
        (model.layer(x) @ model.norms[0](model.prototypes).T).sin().mean()
    ),
}


@pytest.mark.parametrize("runner", [simulate, run])
@pytest.mark.parametrize("name", NORMALISED)
def test_batchnorm_on_other_input_than_every_ranks_rows(name, runner):
    domain = torch.arange(48) % 2
    domain[24:30], domain[30:36] = 0, 1
    data = TensorDataset(randn(48, 4), domain)
    assert_exact(
        Normalising(),
        lambda model, batch: NORMALISED[name](model, *batch),
        data,
        12,
        (2, 1),
        runner,
    )


@pytest.mark.parametrize("split", [(2, 1), (3, 1), (2, 3)], ids=str)
def test_as_many_images_as_they_have_channels(split):
    def loss(model, batch):
        return contrast(model(torch.stack(batch[0]).mean(1)))

    data = [(randn(3, 4), {"label": torch.tensor(row)}) for row in range(15)]
    assert_exact(Keeping(), loss, data, 6, split, collate_fn=lambda r: tuple(zip(*r, strict=True)))


def test_as_many_fields_as_the_last_batch_has_rows():
    def collate(rows):
        return [{"x": torch.stack(column)} for column in zip(*rows, strict=True)]

    def loss(model, batch):
        return contrast(model(batch[0]["x"]) + model(batch[1]["x"]))

    data = [(randn(4), randn(4)) for _ in range(14)]
    assert_exact(Keeping(), loss, data, 6, (2, 1), collate_fn=collate)


def test_a_batch_that_no_audit_can_cut_gets_a_warning():
    def loss(model, batch):
        scores = model(batch["queries"]) @ model(batch["passages"]).T
        return ddpfn.Mean.of(F.cross_entropy(scores, torch.arange(3), reduction="none"))

    model, batch = Keeping(), {"queries": randn(3, 4), "passages": randn(6, 4)}
    step = ddpfn.compose(
        ddpfn.train_step(loss),
        ddpfn.with_state(ddpfn.TrainState.create(model, torch.optim.SGD(model.parameters(), 0.1))),
        ddpfn.with_batches(lambda shard: [batch]),
    )
    with pytest.warns(ddpfn.SplitWarning, match="cannot be counted"):
        simulate(step, 2)
