"""The real DeepSpeed engine. A rank takes seconds to import it, so most tests are slow ones."""

import pytest
import torch
from support import (
    adamw,
    assert_matches,
    batches_of,
    close,
    in_phases,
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
@pytest.mark.parametrize(("number", "world", "optimizer"), [(1, 2, sgd), (2, 3, two_groups)])
def test_thawing_and_freezing_in_mid_run(number, world, optimizer, tmp_path):
    def trains(step, name):
        return step != 3 if name.startswith("2.") else step >= 2

    def phased(update):
        return lambda s, grads: update(s, {n: g for n, g in grads.items() if trains(s.step, n)})

    model, options = mlp(dtype=torch.float32), {"optimizer": optimizer, "clip": 0.3}
    more = ddpfn.with_update(phased), stage(number), ddpfn.with_checkpoints(tmp_path, every=1)
    for steps in (3, 5):
        state = run(training(model, DATA, 5, *more, steps=steps, **options), world).state
    assert_matches(state, in_phases(model, batches_of(DATA, 5), trains, optimizer), 1e-6)


@slow
def test_a_parameter_that_is_frozen_for_one_run_keeps_its_slots(tmp_path):
    def trains(step, name):
        return name.startswith("2.") or step not in (2, 3)

    model, more = mlp(dtype=torch.float32), (stage(2), ddpfn.with_checkpoints(tmp_path, every=1))
    for steps in (2, 4, 5):
        for name, param in model.named_parameters():
            param.requires_grad_(trains(steps - 1, name))
        state = run(
            training(model, DATA, 5, *more, steps=steps, optimizer=adamw, clip=0.3), 2
        ).state
    assert_matches(state, in_phases(model, batches_of(DATA, 5), trains, adamw), 1e-6)


@slow
def test_a_parameter_that_the_loss_does_not_use_stays_still():
    def first_layer(model, batch):
        return model[0](batch[0]).square().mean()

    model, options = mlp(dtype=torch.float32), {"optimizer": adamw, "loss": first_layer}
    state = run(training(model, DATA, 11, stage(2), **options), 2).state
    assert_matches(state, plain(model, batches_of(DATA, 11), **options), 1e-6)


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
    ],
)
def test_what_zero_cannot_do_is_refused(number, options, message):
    with pytest.raises(ValueError, match=message):
        run(training(mlp(dtype=torch.float32), DATA, 11, stage(number), **options), 2)
