"""Models that are mostly frozen: what their checkpoints hold, and changing what is frozen."""

import copy
import json
import shutil
from unittest import mock

import pytest
import torch
from support import (
    ROOT,
    adamw,
    assert_matches,
    batches_of,
    close,
    in_phases,
    mlp,
    mse,
    per_block,
    plain,
    rows,
    run,
    training,
    two_lines,
    validating,
)
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn import with_checkpoints
from ddpfn.checkpoint import frozen
from ddpfn.testing import simulate

DATA = rows(23)
BATCHES = batches_of(DATA, 5)


def adapted(width=6):
    """Its values take no random numbers, since a fixture was made from them."""
    model = mlp(nn.Linear(6, width), nn.Linear(width, 6))
    for number, param in enumerate(model.parameters()):
        param.data = torch.arange(param.numel()).double().add(number).sin().view_as(param) / width
    model[:3].requires_grad_(False)
    return model


def saving(model, folder, steps, *more, **options):
    saves = with_checkpoints(folder, every=1)
    return training(model, DATA, 5, saves, *more, optimizer=adamw, steps=steps, **options)


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_lora_save_costs_what_is_trained(tmp_path):
    import peft

    base = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 2)).double()
    model = peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=["1"]))
    frozen = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    best = validating(mse, DATA), ddpfn.with_best_state()
    simulate(saving(model, tmp_path, 2, *best), 2)
    result = simulate(saving(model, tmp_path, 5, *best), 3)
    assert_matches(result.state, expected := plain(model, BATCHES, optimizer=adamw))
    assert size(tmp_path / "step-00000005") < frozen / 15 and size(tmp_path) < 1.2 * frozen
    for best in (False, True):
        blank = copy.deepcopy(model).apply(lambda m: getattr(m, "reset_parameters", int)())
        close(ddpfn.load_weights(tmp_path, blank, best=best).state_dict(), expected.state_dict())


@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(per_block)]], ids=["bare", "fsdp"])
def test_another_base_is_refused_by_name(wrap, tmp_path):
    run(saving(adapted(), tmp_path, 2, *wrap), 2)
    (other := adapted())[1].bias.data[3] += 1e-9
    with pytest.raises(ValueError, match=r"another base model, whose frozen '1.bias' differs"):
        simulate(saving(other, tmp_path, 5), 2)
    state = run(saving(ddpfn.load_weights(tmp_path, other), tmp_path, 5, *wrap), 3).state
    assert_matches(state, plain(adapted(), BATCHES, optimizer=adamw))


def test_a_checkpoint_by_itself_needs_the_base_model(tmp_path):
    simulate(saving(adapted(), tmp_path / "run", 2), 2)
    alone = shutil.copytree(tmp_path / "run/step-00000002", tmp_path / "copy/step-00000002")
    expected = plain(adapted(), BATCHES[:2], optimizer=adamw)
    close(ddpfn.load_weights(alone, adapted()).state_dict(), expected.state_dict())
    with pytest.raises(ValueError, match=r"holds only what was trained.*'0.bias'"):
        ddpfn.load_weights(alone, mlp(nn.Linear(6, 6), nn.Linear(6, 6)))
    state = simulate(saving(adapted(), alone.parent, 5), 2).state
    assert_matches(state, plain(adapted(), BATCHES, optimizer=adamw))
    assert len(list(alone.parent.glob("frozen-*"))) == 1


@pytest.mark.parametrize("steps", [2, 5], ids=["finished", "longer"])
def test_a_damaged_copy_of_the_base_is_told_and_written_again(steps, tmp_path):
    simulate(saving(adapted(), tmp_path, 2), 2)
    next(tmp_path.glob("frozen-*/tensors-1.safetensors")).write_bytes(b"torn")
    with pytest.warns(UserWarning, match="frozen-.* is damaged.*written again"):
        state = simulate(saving(adapted(), tmp_path, steps), 3).state
    assert_matches(state, ddpfn.load_weights(tmp_path, mlp(nn.Linear(6, 6), nn.Linear(6, 6))), 0)


def test_a_frozen_weight_that_the_run_changes_is_saved_and_returned(tmp_path):
    def halve(state, moment):
        state.params["1.weight"].data /= 2  # Even in a way that torch does not count.

    model, hook = adapted(2000), ddpfn.with_hook(halve, every=1)
    run(saving(model, tmp_path, 2, hook), 2)
    close(run(saving(model, tmp_path, 3, hook), 1).state.params["1.weight"], model[1].weight / 8, 0)


def test_results_and_best_states_share_the_callers_frozen_weights():
    model = adapted(2000)
    step = training(model, DATA, 5, validating(mse, DATA), ddpfn.with_best_state())
    result, given = run(step, 2), step.settings.state.params["1.weight"]
    assert result.state.params["1.weight"] is given is result.best_state.params["1.weight"]
    assert_matches(result.state, plain(model, BATCHES))


def test_hooks_that_keep_states_do_not_copy_frozen_weights():
    def keep(state, moment):
        moment.memory.setdefault("kept", []).append(state)
        places = {one.params["1.weight"].data_ptr() for one in moment.memory["kept"]}
        moment.log({"copies": len(places)})

    step = training(adapted(), DATA, 5, ddpfn.with_hook(keep, every=1))
    assert simulate(step, 2).metrics["copies"] == 1


def zero(module, optimizer):
    return DDP(module), ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer))


@pytest.mark.parametrize("wrapper", [per_block, zero])
@pytest.mark.parametrize("own_step", [False, True])
def test_kept_states_share_a_wrappers_frozen_weights_until_those_change(
    wrapper, own_step, tmp_path
):
    kept = []

    def keep(state, moment):
        kept.append(state.params["1.weight"])
        if moment.step == 3:
            return state.replace(params=state.params | {"1.weight": kept[-1] / 2})
        if moment.step == 5:
            shards = [getattr(one, "_local_tensor", one) for one in kept]
            places = [torch._C._data_address(one) for one in shards]
            moment.log({"copies": len(set(places[:3])), "ratio": (shards[0] / shards[4]).mean()})

    model = adapted(3001)  # Its rows do not divide among the ranks.
    # ZeroRedundancyOptimizer writes to every parameter that it is given.
    optimizer = adamw(param for param in model.parameters() if param.requires_grad)
    step = ddpfn.compose(
        two_lines if own_step else ddpfn.train_step(mse),
        ddpfn.with_state(ddpfn.TrainState.create(model, optimizer)),
        ddpfn.with_sharded_sampler(DATA, 5),
        ddpfn.wrap_with(wrapper),
        ddpfn.with_hook(keep, every=1),
        with_checkpoints(tmp_path, every=1),
    )
    result = run(step, 2)
    assert (result.metrics["copies"], result.metrics["ratio"]) == (1, 2)
    for number, batch in enumerate(BATCHES, 1):
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        model[1].weight.data /= 2 if number == 3 else 1
    assert_matches(result.state, model)


def test_a_version_2_checkpoint_still_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/version-2", tmp_path / "run")
    assert json.loads((folder / "step-00000002/manifest.json").read_text())["version"] == 2
    loaded = ddpfn.load_weights(folder, mlp(nn.Linear(6, 6), nn.Linear(6, 6)))
    close(loaded.state_dict(), plain(adapted(), BATCHES[:2], optimizer=adamw).state_dict())
    result = simulate(saving(adapted(), folder, 5), 3)
    assert_matches(result.state, plain(adapted(), BATCHES, optimizer=adamw))
    assert [c.step for c in result.collectives if c.kind == "gradients"] == [3, 4, 5]


def test_a_version_1_checkpoint_of_a_frozen_model_keeps_its_own_base(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/version-1-frozen", tmp_path / "run")
    (other := adapted())[1].bias.data += 1
    for steps in (3, 5):
        state = simulate(saving(other, folder, steps), 2).state
    assert_matches(state, plain(adapted(), BATCHES, optimizer=adamw))


def head_then_all_then_body(step, name):
    return step < 4 if name.startswith("4.") else step >= 2


WRAPPERS = pytest.mark.parametrize("wrapper", [None, DDP, per_block, zero])


@WRAPPERS
def test_thawing_and_freezing_in_mid_run(wrapper, tmp_path):
    def phased(update):
        def chosen(state, grads):
            kept = {n: g for n, g in grads.items() if head_then_all_then_body(state.step, n)}
            return update(state, kept)

        return chosen

    model = adapted().requires_grad_(True)
    more = ddpfn.with_update(phased), *([ddpfn.wrap_with(wrapper)] if wrapper else [])
    run(saving(model, tmp_path, 1, *more, clip=0.3), 3)
    state = run(saving(model, tmp_path, 5, *more, clip=0.3), 2).state
    assert_matches(state, in_phases(model, BATCHES, head_then_all_then_body, adamw))


@WRAPPERS
def test_thawing_and_freezing_across_resumes(wrapper, tmp_path):
    model, wrap = adapted(), [ddpfn.wrap_with(wrapper)] if wrapper else []
    for steps in (2, 4, 5):
        for name, param in model.named_parameters():
            param.requires_grad_(head_then_all_then_body(steps - 1, name))
        state = run(saving(model, tmp_path, steps, *wrap, clip=0.3), 2).state
    assert_matches(state, in_phases(model, BATCHES, head_then_all_then_body, adamw))


def test_a_save_labels_only_the_frozen_weights_that_have_changed(tmp_path):
    def nudge(state, moment):
        weight = state.params["1.weight"].clone()
        weight[7, 2] += moment.step == 3
        return state.replace(params=state.params | {"1.weight": weight})

    model, more = adapted(width=6000), [ddpfn.with_hook(nudge, every=1)]
    with mock.patch.object(frozen, "label", wraps=frozen.label) as labelling:
        result = simulate(training(model, DATA, 5, *more, with_checkpoints(tmp_path, every=1)), 1)
    names = [call.args[0] for call in labelling.call_args_list]
    assert len(names) == 7 and names.count("1.weight") == 2
    assert_matches(result.state, ddpfn.load_weights(tmp_path, adapted(width=6000)))
