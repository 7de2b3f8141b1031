"""Models that are built on the meta device, and that no process holds whole."""

import re

import pytest
import safetensors.torch
import torch
from support import (
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    per_block,
    plain,
    python,
    rows,
    run,
    script,
    sgd,
    state_of,
)
from torch import nn

import ddpfn


def on_meta(*middle):
    with torch.device("meta"):
        return mlp(*(make() for make in middle))


def reset(module):
    getattr(module, "reset_parameters", int)()


def trained(state, world, *transforms):
    data = ddpfn.with_sharded_sampler(rows(23), 11)
    step = ddpfn.compose(ddpfn.train_step(mse), ddpfn.with_state(state), data, *transforms)
    return run(step, world).state


@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(per_block)]], ids=["bare", "fsdp"])
def test_weights_come_from_several_files(wrap, tmp_path):
    model = mlp()
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        safetensors.torch.save_file({name: tensor}, tmp_path / f"model-{number}.safetensors")
    state = state_of(on_meta(), weights=tmp_path)
    assert_matches(trained(state, 3, *wrap), plain(model, batches_of(rows(23), 11)))
    assert_matches(state, model, 0)


def test_init_gives_the_same_weights_to_any_number_of_ranks():
    def make(seed=0):
        return state_of(on_meta(lambda: nn.BatchNorm1d(6).eval()), init=reset, seed=seed)

    model = make().to_module()
    assert 0 < model[0].weight.abs().max() <= 0.5 and model[1].running_var.eq(1).all()
    assert not torch.equal(make(1).params["0.weight"], model[0].weight)
    expected = plain(model, batches_of(rows(23), 11))
    assert_matches(trained(make(), 1), expected)
    assert_matches(trained(make(), 3, ddpfn.wrap_with(per_block)), expected)


def test_init_fills_what_the_files_lack(tmp_path):
    first = {f"0.{name}": tensor for name, tensor in mlp()[0].state_dict().items()}
    safetensors.torch.save_file(first, tmp_path / "part.safetensors")
    with pytest.raises(ValueError, match=r"'2.weight' has no values yet.*is not in"):
        state_of(on_meta(), weights=tmp_path)
    with pytest.warns(UserWarning, match=r"lacks '2.weight', '2.bias', .* come from init"):
        state = state_of(on_meta(), weights=tmp_path, init=reset)
    with pytest.warns(UserWarning, match=r"lacks '2.weight', .* from the model as you built it"):
        state_of(mlp(), weights=tmp_path)
    close({name: state.params[name] for name in first}, first, 0)
    torch.save(state, tmp_path / "state.pt")
    (tmp_path / "part.safetensors").unlink()
    close(torch.load(tmp_path / "state.pt", weights_only=False).params, state.params, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'0.weight' has no values yet, since it is on the meta device"),
        ({"init": lambda module: None}, "init gives no values to"),
        ({"init": lambda m: hasattr(m, "weight") and m.weight.zero_()}, "no values to '..bias'"),
        ({"weights": "absent"}, "there is no .safetensors file at"),
        ({"weights": "text.safetensors"}, "is no sound safetensors file"),
        ({"weights": "other.safetensors"}, "no name in .* is one of the model's"),
        ({"weights": "small.safetensors"}, re.escape("'0.bias' has shape (1,)")),
    ],
)
def test_a_meta_tensor_with_no_way_to_fill_it_is_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    safetensors.torch.save_file({"other": torch.ones(1)}, "other.safetensors")
    safetensors.torch.save_file({"0.bias": torch.ones(1)}, "small.safetensors")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ddpfn.TrainState.create(blank := on_meta(), sgd(blank.parameters()), **options)


def test_leaving_the_state_behind_needs_a_place_to_keep_it(tmp_path):
    data, model = ddpfn.with_sharded_sampler(rows(23), 11), mlp()
    step = ddpfn.compose(ddpfn.train_step(mse), ddpfn.with_state(state_of(model)), data)
    with pytest.raises(ValueError, match="the trained state would be lost"):
        run(step, 2, return_state=False)
    assert run(ddpfn.with_checkpoints(tmp_path, every=9)(step), 2, return_state=False).state is None
    loaded = ddpfn.TrainState.create(ddpfn.load_weights(tmp_path, mlp()))
    assert_matches(loaded, plain(model, batches_of(rows(23), 11)))


LAYERS, WIDTH, CAP = 96, 2048, 1500 << 20
UNDER_A_CAP = f"""
    import resource, sys, torch, ddpfn
    from torch import nn
    from support import per_block

    def init(module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std={WIDTH} ** -0.5)

    resource.setrlimit(resource.RLIMIT_DATA, ({CAP}, {CAP}))  # Ranks inherit it.
    try:
        torch.empty({LAYERS}, {WIDTH}, {WIDTH})
        sys.exit("The cap does not hold.")
    except RuntimeError:
        pass
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear({WIDTH}, {WIDTH}, False) for _ in range({LAYERS})))
    state = ddpfn.TrainState.create(model, torch.optim.SGD(model.parameters(), 1e-4), init=init)
    for steps, world in (1, 8), (2, 6):
        step = ddpfn.compose(
            ddpfn.train_step(lambda model, batch: model(batch).square().mean()),
            ddpfn.with_state(state),
            ddpfn.with_sharded_sampler(torch.eye({WIDTH})[:8], 8, steps=steps),
            ddpfn.wrap_with(per_block),
            ddpfn.with_checkpoints("saved", every=1),
        )
        history = ddpfn.run_distributed(step, world, device="cpu", return_state=False).history
    print(*(row["loss"] for row in history))
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_model_larger_than_any_process_may_be_is_trained_saved_and_resumed(tmp_path):
    assert LAYERS * WIDTH * WIDTH * 4 > CAP
    printed = python(
        script(tmp_path, UNDER_A_CAP), cwd=tmp_path, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"
    )
    model = nn.Sequential(
        *(nn.utils.skip_init(nn.Linear, WIDTH, WIDTH, False) for _ in range(LAYERS))
    )
    ddpfn.load_weights(tmp_path / "saved/step-00000001", model)
    losses, batch = [], torch.eye(WIDTH)[:8]
    model = plain(
        model,
        [batch],
        lambda m, b: m(b).square().mean(),
        lambda p: torch.optim.SGD(p, 1e-4),
        losses=losses,
    )
    first, second = map(float, printed.split()[-2:])
    assert second < first and second == pytest.approx(losses[0], rel=1e-4)
    expected = model[40].weight.detach().clone()
    close(ddpfn.load_weights(tmp_path / "saved", model)[40].weight.detach(), expected, 1e-7)
