"""Real models and unusual losses."""

import copy

import pytest
import torch
from support import (
    assert_matches,
    batches_of,
    close,
    every_transport,
    mlp,
    mse,
    plain,
    rows,
    run,
    sgd,
    state_of,
    training,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import ddpfn
from ddpfn.testing import simulate

ENGINES = {
    "shm": ([], "shm"),
    "gloo": ([], "gloo"),
    "ddp": ([ddpfn.wrap_with(DDP)], "shm"),
}
every_engine = pytest.mark.parametrize(("wrap", "backend"), ENGINES.values(), ids=ENGINES)


@every_engine
def test_gpt2_with_tied_weights_checkpointing_and_masked_labels(wrap, backend):
    from transformers import GPT2Config, GPT2LMHeadModel

    def total(model, batch):
        logits = model(batch[0], use_cache=False).logits[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), batch[1][:, 1:].flatten(), reduction="sum")

    def count(batch):
        return (batch[1][:, 1:] != -100).sum()

    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(vocab_size=19, n_positions=9, n_embd=8, n_layer=2, n_head=2, **quiet)
    model = GPT2LMHeadModel(config).double().train()
    model.gradient_checkpointing_enable()
    tokens = torch.randint(19, (11, 9))
    data = TensorDataset(
        tokens, torch.where(torch.arange(9) < torch.arange(11)[:, None], tokens, -100)
    )
    step = training(
        model,
        data,
        7,
        ddpfn.with_no_sync(2),
        *wrap,
        loss=lambda m, b: ddpfn.Mean(total(m, b), count(b)),
    )
    result = run(step, 2, backend=backend)
    assert_matches(
        result.state, plain(model, batches_of(data, 7), lambda m, b: total(m, b) / count(b))
    )
    trained = result.state.to_module()
    assert trained.lm_head.weight is trained.transformer.wte.weight


def gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return mse(model, batch) + slope.square().sum(1).mean()


def forward_mode(model, batch):
    return torch.func.jvp(model, (batch[0],), (torch.ones_like(batch[0]),))[1].square().mean()


def vectorised(model, batch):
    return torch.func.vmap(torch.func.jacrev(model))(batch[0]).square().mean()


def recomputed(model, batch):
    return F.mse_loss(checkpoint(model, batch[0], use_reentrant=False), batch[1])


def reentrant(model, batch):
    hidden = checkpoint(model[1:], model[0](batch[0]), use_reentrant=True)
    return F.mse_loss(hidden, batch[1])


@every_engine
@pytest.mark.parametrize(
    "loss", [gradient_penalty, forward_mode, vectorised, recomputed, reentrant]
)
def test_this_inside_a_loss(wrap, backend, loss):
    model, data = mlp(), rows(8)
    step = training(model, data, 7, ddpfn.with_no_sync(2), *wrap, loss=loss)
    assert_matches(run(step, 2, backend=backend).state, plain(model, batches_of(data, 7), loss))


@every_engine
def test_two_models_with_two_optimizers(wrap, backend):
    def critic_loss(critic, maker, batch):
        return (critic(maker(batch[0]).detach()) - critic(batch[1])).tanh().mean()

    def maker_loss(maker, critic, batch):
        return -critic(maker(batch[0])).tanh().mean()

    def step(state, batch):
        maker = state["maker"].to_module()
        critic, _ = ddpfn.train_step(lambda m, b: critic_loss(m, maker, b))(state["critic"], batch)
        judge = critic.to_module()
        maker, _ = ddpfn.train_step(lambda m, b: maker_loss(m, judge, b))(state["maker"], batch)
        return {"maker": maker, "critic": critic}, {}

    models, data = {"maker": mlp(), "critic": nn.Linear(2, 1).double()}, rows(11)
    start = ddpfn.with_state({name: state_of(model) for name, model in models.items()})
    composed = ddpfn.compose(step, start, ddpfn.with_sharded_sampler(data, 5), *wrap)
    result = run(composed, 2, backend=backend)
    maker, critic = copy.deepcopy(models).values()
    turns = [(critic, maker, critic_loss), (maker, critic, maker_loss)]
    optimizers = [sgd(model.parameters()) for model, _, _ in turns]
    for batch in batches_of(data, 5):
        for (model, other, loss), optimizer in zip(turns, optimizers, strict=True):
            optimizer.zero_grad()
            loss(model, other, batch).backward()
            optimizer.step()
    assert_matches(result.state["maker"], maker)
    assert_matches(result.state["critic"], critic)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)
        self.out = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
        self.finish = lambda hidden: self.out(hidden[:, -1])

    def forward(self, x):
        return self.finish(self.lstm(x.view(-1, 2, 2))[0])


@every_transport
def test_an_lstm_a_parametrization_and_a_lambda_that_holds_the_model(runner):
    def build():
        torch.manual_seed(1)
        return Recurrent().double()

    data, expected = rows(9), build()
    optimizer = sgd(expected.parameters())
    for batch in batches_of(data, 4):
        optimizer.zero_grad()
        mse(expected, batch).backward()
        optimizer.step()
    assert_matches(runner(training(build(), data, 4), 2).state, expected)


@every_transport
def test_collectives_are_differentiable_under_torch_func(runner):
    def objective(weight, x, gather=ddpfn.all_gather, add=ddpfn.all_sum):
        joined = gather(x @ weight)
        return (joined @ joined.T).tanh().sum() + add((x @ weight).sum()).square()

    def step(weight, batch):
        # Every rank computes the same value, so their gradients add up to world_size() of it.
        grad = ddpfn.all_sum(torch.func.grad(objective)(weight, batch[0])) / ddpfn.world_size()
        return grad, {}

    weight, data = torch.randn(4, 2).double(), rows(2)
    expected = torch.func.grad(objective)(weight, data.tensors[0], lambda t: t, lambda t: t)
    composed = ddpfn.compose(step, ddpfn.with_state(weight), ddpfn.with_sharded_sampler(data, 2))
    close(runner(composed, 3).state, expected)


@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_accumulation(wrap, dtype):
    def loss(model, batch):
        out = model(batch[0])
        assert out.dtype == dtype
        return F.mse_loss(out, batch[1])

    def under_autocast(model, batch):
        with torch.autocast("cpu", dtype):
            return loss(model, batch)

    model, data = mlp(dtype=torch.float32), rows(23, torch.float32)
    step = training(
        model, data, 12, ddpfn.with_autocast(dtype), ddpfn.with_no_sync(2), *wrap, loss=loss
    )
    state = run(step, 2).state
    assert_matches(
        state, plain(model, batches_of(data, 12), under_autocast), torch.finfo(dtype).eps
    )
    assert (state.loss_scale is not None) == (dtype == torch.float16)


class Multiples(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(width * width).bfloat16() for _ in range(2))

    def forward(self, x):
        return x * self.parts[0] + 2 * x * self.parts[1]


@pytest.mark.parametrize("width", [9, 400, 800], ids=["small", "small until widened", "large"])
def test_gradients_that_are_wider_than_their_parameters(width):
    """In the second step, a rank has no rows."""

    def loss(model, batch):
        for param in model.parameters():
            param.grad_dtype = torch.float32
        return model(batch[0]).float().sum(1).mean()

    def optimizer(params):
        return torch.optim.SGD(params, 1.0)

    # The gradients are exact, as is every sum of them.
    model, data = Multiples(width), TensorDataset(torch.arange(1.0, 6).bfloat16()[:, None])
    job = training(model, data, 4, loss=loss, optimizer=optimizer, epochs=2)
    result = run(ddpfn.compose(job, ddpfn.with_audit(False)), 2)
    assert_matches(result.state, plain(model, batches_of(data, 4, 2), loss, optimizer=optimizer))


def test_a_float16_model_whose_step_takes_gradients_under_bfloat16_autocast():
    def step(state, batch):
        with torch.autocast("cpu", torch.bfloat16):
            _, grads, metrics = ddpfn.grad(lambda m, x: m(x).float().sum())(state, batch)
        return state.replace(extras=grads), metrics

    start = ddpfn.with_state(ddpfn.TrainState.create(nn.Linear(1, 1).half()))
    feed = ddpfn.with_sharded_sampler(torch.arange(4.0).half()[:, None], 4)
    grads = run(ddpfn.compose(step, start, feed, ddpfn.with_audit(False)), 2).state.extras
    assert (grads["weight"].item(), grads["bias"].item()) == (6, 4)


def test_float16_keeps_tiny_gradients_and_large_sums():
    def tiny(model, batch):
        return mse(model, batch) * 1e-7

    def large(model, batch):
        return ddpfn.Mean.of((model(batch[0]) + 200).expand(500, -1, -1))

    model, data, half = (
        mlp(dtype=torch.float32),
        rows(8, torch.float32),
        ddpfn.with_autocast(torch.float16),
    )
    for loss, whole in ((tiny, tiny), (large, lambda m, b: m(b[0]).mean())):

        def step(state, batch, loss=loss):
            state, grads, metrics = ddpfn.grad(loss)(state, batch)
            return state.replace(extras=grads), metrics

        parts = ddpfn.with_state(state_of(model)), ddpfn.with_sharded_sampler(data, 8)
        result = simulate(ddpfn.compose(step, half, ddpfn.with_no_sync(2), *parts), 2)
        [expected] = torch.autograd.grad(whole(model, data[:]), model[0].weight)
        assert (result.state.extras["0.weight"] - expected).norm() < 0.03 * expected.norm()
    assert result.metrics["loss"] == pytest.approx(200, abs=2)


def test_float16_lowers_its_scale_and_loses_no_update():
    def loud(model, batch):
        return mse(model, batch) * 1000

    def slow(params):
        return torch.optim.SGD(params, lr=1e-4)

    model, data = mlp(dtype=torch.float32), rows(12, torch.float32)
    step = training(model, data, 4, ddpfn.with_autocast(torch.float16), loss=loud, optimizer=slow)
    state = simulate(step, 2).state
    assert state.step == 3 and state.loss_scale[0] < 2**10
    assert_matches(state, plain(model, batches_of(data, 4), loud, slow), 1e-3)


@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])
def test_compile_with_accumulation(wrap):
    def loss(model, batch):
        errors = (model(batch[0]) - batch[1]).square()
        return ddpfn.Mean.of(errors), {
            "compiled": ddpfn.Sum(int(torch.compiler.is_compiling())),
            "worst": ddpfn.Max(errors),
            "all": ddpfn.Gather(errors),
        }

    model, data = mlp(), rows(16)
    compiled = ddpfn.with_compile(backend="aot_eager", fullgraph=True)
    result = run(training(model, data, 8, compiled, ddpfn.with_no_sync(2), *wrap, loss=loss), 2)
    assert_matches(result.state, plain(model, batches_of(data, 8)))
    assert result.metrics["compiled"] == 8


@pytest.mark.slow
def test_compile_round_collectives():
    def loss(model, batch, gather=ddpfn.all_gather):
        return (gather(model(batch[0])).softmax(0) * gather(batch[1])).sum()

    model, data = mlp(nn.BatchNorm1d(6)), rows(14)
    transforms = ddpfn.with_compile(backend="aot_eager"), ddpfn.with_sync_batchnorm()
    result = run(training(model, data, 7, *transforms, loss=loss), 2)
    assert_matches(
        result.state, plain(model, batches_of(data, 7), lambda *a: loss(*a, lambda t: t))
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_compile_with_the_default_backend():
    model, data = mlp(), rows(17)
    result = run(training(model, data, 8, ddpfn.with_compile(), ddpfn.with_no_sync(2)), 2)
    assert_matches(result.state, plain(model, batches_of(data, 8)))
