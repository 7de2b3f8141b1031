"""A rank's peak of device memory, in units of the size of the weights, with AdamW."""

import pytest
import torch
from accelerator import KIND, MODULE, MOST, run, run_anyhow
from support import validating
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import ddpfn

LAYERS, WIDTH = 24, 256
WEIGHTS = LAYERS * WIDTH * WIDTH * 4
DATA = torch.randn(16, WIDTH)


@pytest.fixture(autouse=True)
def _no_workspace(monkeypatch):
    """cuBLAS would keep 32 MB, which is five times these weights."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")


def network(bias=False):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias) for _ in range(LAYERS)))


def loss(model, batch):
    return model(batch).square().mean()


def state_of(model):
    # On a GPU, the default kernels take another copy of the weights as scratch space.
    return ddpfn.TrainState.create(model, torch.optim.AdamW(model.parameters(), foreach=False))


class Peak:
    """A metric that is read when the ranks merge theirs, so that the step stays built in."""

    def __init__(self, value=0):
        self.value = value

    def merge(self, other):
        return Peak(max(self.value, other.value))

    def compute(self):
        return self.value


def peak(*transforms, runner=run_anyhow, world=2, epochs=3, step=None, model=None):
    model = model or network()
    weight = model[0].weight

    def noting(model, batch):
        return loss(model, batch), {
            "peak": Peak(torch.get_device_module(KIND).max_memory_allocated())
        }

    start, data = (
        ddpfn.with_state(state_of(model)),
        ddpfn.with_sharded_sampler(DATA.to(weight.dtype), 8, epochs=epochs),
    )
    step = ddpfn.compose((step or ddpfn.train_step)(noting), start, data, *transforms)
    return runner(step, world).metrics["peak"] / (LAYERS * weight.nbytes)


def own_step(loss_fn):
    def step(state, batch):
        state, grads, metrics = ddpfn.grad(loss_fn)(state, batch)
        return state.apply_gradients(grads), metrics

    return step


def test_a_plain_run():
    assert 4 <= peak(ddpfn.with_no_sync(2)) <= 5.5


def test_hooks_that_keep_nothing_and_the_best_state_cost_nothing(tmp_path):
    hook = ddpfn.with_hook(lambda state, moment: moment.log({"n": state.step}), every=1)
    saving = ddpfn.with_checkpoints(tmp_path, every=2)
    assert 4 <= peak(hook, validating(loss, DATA), ddpfn.with_best_state(), saving) <= 5.5


def reading_the_rate(update):
    def measured(state, grads):
        rate = state.opt_state["groups"][0]["lr"]
        state, metrics = update(state, grads)
        return state, {**metrics, "lr": rate}

    return measured


@pytest.mark.parametrize(
    "more",
    [[], [ddpfn.with_donation()], [validating(loss, DATA)]],
    ids=["pure", "donating", "validated"],
)
def test_a_step_of_ones_own(more):
    assert 4 <= peak(*more, step=own_step) <= 5.5


def test_a_transform_of_the_update():
    assert 4 <= peak(ddpfn.with_update(reading_the_rate)) <= 5.5


@pytest.mark.parametrize(("more", "most"), [([], 5.5), ([ddpfn.with_no_sync(4)], 6.5)])
def test_bfloat16_weights(more, most):
    assert 4 <= peak(*more, model=network().bfloat16()) <= most


def by_layer(module, **options):
    for layer in module.children():
        fully_shard(layer, **options)
    return fully_shard(module, **options)


@pytest.mark.skipif(MOST < 4, reason="it needs four devices")
@pytest.mark.slow
def test_an_audit_under_fsdp_and_autocast_keeps_no_casts_of_whole_weights():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    more = ddpfn.wrap_with(by_layer, mp_policy=policy), ddpfn.with_autocast(torch.bfloat16)
    assert 1 <= peak(*more, runner=run, world=4, model=network(bias=True)) <= 1.25


@pytest.mark.skipif(MOST < 4, reason="it needs four devices")
@pytest.mark.slow
def test_fsdp_on_four_ranks_at_the_start_and_on_a_resume(tmp_path):
    sharded = ddpfn.wrap_with(by_layer), ddpfn.with_checkpoints(tmp_path, every=1)
    for epochs in (1, 2):
        assert 1 <= peak(*sharded, ddpfn.with_no_sync(2), runner=run, world=4, epochs=epochs) <= 1.5


def test_the_callers_snapshot_of_a_model_on_the_device_is_on_the_host():
    model = network().to(KIND)
    before = MODULE.memory_allocated()
    data = ddpfn.with_sharded_sampler(DATA, 8)
    step = ddpfn.compose(ddpfn.train_step(loss), ddpfn.with_state(state_of(model)), data)
    result = run(step, 1)
    assert MODULE.memory_allocated() - before < WEIGHTS / 100
    assert all(param.is_cpu for param in result.state.params.values())


@pytest.mark.parametrize("transforms", [[], [ddpfn.with_no_sync(2)]])
def test_a_loop_of_ones_own(transforms):
    data = ddpfn.with_sharded_sampler(DATA, 8, epochs=3)
    train = ddpfn.compose(ddpfn.train_step(loss, max_grad_norm=0.1), data, *transforms)

    def main():
        state = state_of(network())
        for batch in ddpfn.batches(train):
            assert batch.device.type == KIND
            ddpfn.eval_step(loss)(state, DATA)
            state, _ = train(state.with_hyperparameters(lr=0.01), batch)
        return state, torch.get_device_module(KIND).max_memory_allocated() / WEIGHTS

    state, most = ddpfn.on_ranks(main, 2, device=f"{KIND}:0")
    assert 4 <= most <= 5.5 and all(param.is_cpu for param in state.params.values())
