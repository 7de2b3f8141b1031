"""The real DeepSpeed engine. A rank takes seconds to import it, so most tests are slow ones."""

import pytest
import torch
from support import (
    adamw,
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    plain,
    rows,
    run,
    sgd,
    training,
)

import ddpfn

slow = pytest.mark.slow
DATA = rows(23, torch.float32)


def engine(module, optimizer, stage, **changes):
    import deepspeed

    # Building its shared memory operator takes most of a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    config = {key: value for key, value in (config | changes).items() if value is not None}
    return deepspeed.initialize(model=module, optimizer=optimizer, config=config)


def stage(number, **changes):
    return ddpfn.wrap_with(engine, stage=number, **changes)


def two_groups(params):
    first, *others = params
    return adamw([{"params": [first], "lr": 0.03}, {"params": others, "weight_decay": 0.3}])


@pytest.mark.parametrize(
    ("number", "world", "optimizer"),
    [
        (0, 2, sgd),
        pytest.param(1, 2, sgd, marks=slow),
        pytest.param(1, 3, two_groups, marks=slow),
        pytest.param(2, 1, adamw, marks=slow),
        pytest.param(2, 3, sgd, marks=slow),
    ],
)
def test_accumulation_and_clipping(number, world, optimizer):
    model, options = mlp(dtype=torch.float32), {"optimizer": optimizer, "clip": 0.3}
    step = training(model, DATA, 11, ddpfn.with_no_sync(2), stage(number), **options)
    assert_matches(run(step, world).state, plain(model, batches_of(DATA, 11), **options), 1e-6)


@pytest.mark.parametrize("number", [pytest.param(1, marks=slow), 2])
def test_checkpoints_resume_with_and_without_zero(number, tmp_path):
    model, options = mlp(dtype=torch.float32), {"optimizer": two_groups, "clip": 0.3}
    common = ddpfn.with_no_sync(2), ddpfn.with_checkpoints(tmp_path, every=1)
    for steps, world, wrap in (1, 3, []), (3, 2, [stage(number)]), (5, 1, []):
        state = run(training(model, DATA, 5, *common, *wrap, steps=steps, **options), world).state
        assert_matches(state, plain(model, batches_of(DATA, 5)[:steps], **options), 1e-6)
        assert state.opt_state["slots"]["0.weight"]["exp_avg"].shape == (6, 4)


@slow
def test_the_configs_own_clipping_and_accumulation():
    model = mlp(dtype=torch.float32)
    wrap = stage(2, gradient_clipping=0.3, gradient_accumulation_steps=4)
    state = run(training(model, DATA, 11, ddpfn.with_no_sync(3), wrap), 2).state
    assert_matches(state, plain(model, batches_of(DATA, 11), clip=0.3), 1e-6)


@slow
def test_a_step_may_use_a_state_twice_and_keep_it():
    def step(state, batch):
        _, grads, _ = ddpfn.grad(mse)(state, batch)
        state.apply_gradients({name: -grad for name, grad in grads.items()})
        state, grads, metrics = ddpfn.grad(mse)(state, batch)
        return state.apply_gradients(grads), metrics

    model = mlp(dtype=torch.float32)
    start = ddpfn.with_state(ddpfn.TrainState.create(model, adamw(model.parameters())))
    data, best = ddpfn.with_sharded_sampler(DATA, 11, epochs=2), ddpfn.with_best_state("loss")
    result = run(ddpfn.compose(step, start, data, best, stage(2)), 2)
    assert_matches(result.state, plain(model, batches_of(DATA, 11, 2), optimizer=adamw), 1e-6)
    close(result.best_state.opt_state["slots"], result.state.opt_state["slots"], 0)


@slow
def test_the_default_clipping_is_told():
    with pytest.warns(UserWarning, match="DeepSpeed clips gradients to 1.0"):
        run(training(mlp(dtype=torch.float32), DATA, 11, stage(1, gradient_clipping=None)), 1)


@slow
@pytest.mark.parametrize(
    ("number", "options", "message"),
    [
        (3, {}, "stage 3 empties the parameters"),
        (1, {"optimizer": torch.optim.Adafactor}, "may change what Adafactor computes"),
        (2, {"loss": lambda model, batch: model[0](batch[0]).mean()}, "cannot leave '2.weight'"),
    ],
)
def test_what_zero_cannot_do_is_refused(number, options, message):
    with pytest.raises(ValueError, match=message):
        run(training(mlp(dtype=torch.float32), DATA, 11, stage(number), **options), 2)
