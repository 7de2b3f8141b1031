"""A run on a device with a cap on its memory."""

import pytest
import torch
from accelerator import KIND, REAL, run_anyhow
from support import assert_matches, batches_of, plain, report, training
from torch import nn

import ddpfn

#: A row's activations take about this much, and the weights far less. CUDA reserves 20 MB at once.
ROW = (64 if REAL else 1) << 20
DATA = torch.randn(48, 4, generator=torch.Generator().manual_seed(0)).double()


class Spread(nn.Module):
    def forward(self, x):
        places = torch.linspace(0, 1, ROW // 8 // 24, dtype=x.dtype, device=x.device)
        return (x[..., None] * places).tanh().mean(-1)


def network():
    return nn.Sequential(nn.Linear(4, 8), Spread(), nn.Linear(8, 1)).double()


def loss(model, batch):
    return model(batch).square().mean()


def capped(model, rows, *more, rank=None):
    def start():
        if rank in (None, ddpfn.rank()):
            cap(rows * ROW)
        return state

    def counted(model, batch):
        return loss(model, batch), {"rows": ddpfn.Max(len(batch))}

    state = training(model, DATA, 24).settings.state
    feed = ddpfn.with_state(start), ddpfn.with_sharded_sampler(DATA, 24)
    return ddpfn.compose(ddpfn.train_step(counted), *feed, *more)


def cap(size):
    if REAL:
        torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    else:
        import strict_device

        strict_device.cap = size


@pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
@pytest.mark.parametrize(("world", "rank"), [(1, None), (2, None), (2, 1)])
@pytest.mark.parametrize("rows", [5, 10], ids=["in forward", "in backward"])
def test_slices_shrink_until_they_fit(world, rank, rows):
    model = network()
    with pytest.warns(UserWarning, match="ran out of memory") as caught:
        result = run_anyhow(capped(model, rows, rank=rank), world)
    assert sum("ran out of memory" in str(one.message) for one in caught) == 1
    assert rows // 3 <= result.metrics["rows"] <= rows
    on_device = plain(model.to(KIND), batches_of(DATA.to(KIND), 24), loss)
    assert_matches(result.state, on_device.cpu())


@pytest.mark.filterwarnings("ignore::ddpfn.SplitWarning")
def test_one_row_that_is_too_much():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        run_anyhow(capped(network(), 0.8, rank=1), 2)
    assert "one row is too much" in report(caught.value)
