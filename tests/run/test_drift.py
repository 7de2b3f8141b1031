"""Replicas that part are noticed."""

import collections

import pytest
import torch
from support import Box

import ddpfn
from ddpfn import Sum
from ddpfn.testing import simulate


@pytest.mark.parametrize("hold", [Box, Sum, lambda t: collections.deque([t]), lambda t: {t.item()}])
def test_drift_is_found_inside_any_object(hold):
    def holding(total):
        data = ddpfn.with_sharded_sampler(torch.arange(5), 5)
        return ddpfn.compose(lambda state, batch: (hold(total(batch.sum())), {}), data)

    simulate(holding(ddpfn.all_sum), 2)
    with pytest.raises(RuntimeError, match="Replicas differ"):
        simulate(holding(lambda own: own), 2)
