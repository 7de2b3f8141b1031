import math
import tempfile
from pathlib import Path

import pytest
import torch

import ddpfn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    model = torch.nn.Linear(3, 1)
    doctest_namespace.update(
        math=math,
        torch=torch,
        ddpfn=ddpfn,
        loss_fn=loss_fn,
        state=ddpfn.TrainState.create(model, torch.optim.SGD(model.parameters(), lr=0.1)),
        batch=(torch.ones(5, 3), torch.ones(5, 1)),
    )


def loss_fn(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


@pytest.fixture
def short_folder():
    """Loader workers' sockets need a shorter path than `tmp_path` may have."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)
