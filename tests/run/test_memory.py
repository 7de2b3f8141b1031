"""A step lets go of the old state at once, without waiting for the garbage collector."""

import gc
import weakref

import pytest
import torch
from losses import EXACT, loss_of, network, ragged
from support import training

import ddpfn
from ddpfn.testing import simulate

LOSSES = {
    "one term": loss_of(EXACT["ignore_index"]),
    "two terms": loss_of(EXACT["ignore_index"], EXACT["selected"], factors=[1, 1]),
    "gathering": loss_of(lambda m, out, b: ddpfn.all_gather(out).var()),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("micro", [1, 2])
def test_old_states_do_not_pile_up(name, micro):
    def counting(step):
        def counted(state, batch):
            state, metrics = step(state, batch)
            seen.extend(map(weakref.ref, state.params.values()))
            alive = torch.tensor(sum(ref() is not None for ref in seen) / len(state.params))
            return state, {**metrics, "states": ddpfn.Max(alive)}

        return counted

    seen = []
    step = training(network(), ragged(), 7, ddpfn.with_no_sync(micro), loss=LOSSES[name], epochs=6)
    gc.disable()
    try:
        result = simulate(ddpfn.compose(step, counting), 1)
    finally:
        gc.enable()
    assert 1 <= max(row["states"] for row in result.history) <= 3
