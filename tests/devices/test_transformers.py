"""A transformer with attention dropout, on the fused kernels and the compiler of the device."""

import pytest
import torch
from accelerator import KIND, REAL, run, run_anyhow
from support import plain, training
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import ddpfn
from ddpfn.util.still import Still

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
only_real = pytest.mark.skipif(not REAL, reason="it needs CUDA's own kernels")
DATA = torch.randint(50, (44, 33), generator=torch.Generator().manual_seed(0))


class Decoder(nn.Module):
    def __init__(self, dropout=0.0, kernel=SDPBackend.MATH, width=128):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, width), nn.Linear(width, 50)
        self.mix, self.dropout, self.kernel = nn.Linear(width, 3 * width), dropout, int(kernel)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.mix(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(SDPBackend(self.kernel)):
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        return self.head(y.transpose(1, 2).flatten(2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        self.layers = nn.LSTM(32, 32, 2, batch_first=True, dropout=0.5)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))[0])


def next_token(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())


def rows_seen(loss):
    """The most rows of a call tell the plans apart, since under Whole the loss gets them all."""
    return lambda model, batch: (loss(model, batch), {"rows": ddpfn.Max(len(batch))})


def centred(model, batch):
    """Its value is that of `next_token`, and only its gradient looks across rows."""
    scores = model(batch[:, :-1]).float()
    mixed = scores + 3 * (scores.mean(0) - scores.mean(0).detach())
    return F.cross_entropy(mixed.flatten(0, 1), batch[:, 1:].flatten())


FUSED = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
MODELS = [
    pytest.param(lambda: Decoder(0.5), id="math"),
    *(pytest.param(lambda k=k: Decoder(0.5, k), id=k.name, marks=only_real) for k in FUSED),
    pytest.param(Recurrent, id="LSTM", marks=only_real),
]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("loss", "rows"), [(next_token, 11), (centred, 22)])
def test_dropout_neither_alarms_nor_blinds_the_audit(model, loss, rows):
    more = ddpfn.with_no_sync(2), ddpfn.with_autocast()
    result = run(training(model(), DATA, 22, *more, loss=rows_seen(loss)), 1)
    assert result.metrics["rows"] == rows


@pytest.mark.parametrize("model", MODELS[1:])
def test_a_fused_kernel_that_is_held_still_has_the_gradient_without_dropout(model):
    def gradient(model):
        return torch.autograd.grad(under_autocast(model, DATA.to(KIND)), model.embed.weight)[0]

    model = model().to(KIND)
    with Still():
        held = gradient(model)
    getattr(model, "layers", model).dropout = 0.0
    assert (held - gradient(model)).norm() < 0.02 * held.norm()


@only_real
def test_a_recurrent_layer_whose_weights_cudnn_lays_out():
    model = Recurrent().double()
    model.layers.dropout = 0.0
    state = run_anyhow(training(model, DATA, 11, ddpfn.with_no_sync(2), loss=next_token), 2).state
    assert_moved_alike(state, model, plain(model, DATA.split(11), next_token), 1e-4)


def assert_moved_alike(state, before, after, within):
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        assert (state.params[name] - new).norm() <= within * (new - old).norm(), name


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_bfloat16(weights):
    model = Decoder(kernel=SDPBackend.FLASH_ATTENTION if REAL else SDPBackend.MATH).to(weights)
    more = ddpfn.with_no_sync(3), ddpfn.with_autocast()
    state = run_anyhow(training(model, DATA, 22, *more, loss=next_token), 2).state
    expected = plain(model.to(KIND), DATA.to(KIND).split(22), under_autocast).cpu()
    assert_moved_alike(state, model.cpu(), expected, 0.03 if weights == torch.float32 else 0.3)


def under_autocast(model, batch):
    with torch.autocast(KIND, torch.bfloat16):
        return next_token(model, batch)


def network():
    return nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 50))


def with_metrics(model, batch):
    values = {"first": ddpfn.Gather(batch[:, 0] * 2), "most": ddpfn.Max(batch.sum(1))}
    return next_token(model, batch), values


@only_real
@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_and_with_cuda_graphs(mode, slices):
    model, more = network(), (ddpfn.with_no_sync(slices), ddpfn.with_compile(mode=mode))
    losses, batches = [], DATA[:36].split(6)
    result = run(training(model, DATA[:36], 6, *more, loss=with_metrics), 1)
    assert result.metrics["first"].equal(DATA[:36, 0] * 2)
    assert result.metrics["most"] == DATA[:36].sum(1).max()
    assert_moved_alike(result.state, model, plain(model, batches, next_token, losses=losses), 1e-3)
    assert [row["loss"] for row in result.history] == pytest.approx(losses, rel=1e-4)


@only_real
def test_a_step_of_ones_own_keeps_the_gradients_of_a_cuda_graph():
    def step(state, batch):
        state, first, _ = ddpfn.grad(next_token)(state, batch[:3])
        state, second, values = ddpfn.grad(next_token)(state, batch[3:])
        return state.apply_gradients({k: (first[k] + second[k]) / 2 for k in first}), values

    model = network()
    start = ddpfn.TrainState.create(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    feed = ddpfn.with_state(start), ddpfn.with_sharded_sampler(DATA[:36], 6)
    state = run(ddpfn.compose(step, ddpfn.with_compile(mode="reduce-overhead"), *feed), 1).state
    assert_moved_alike(state, model, plain(model, DATA[:36].split(6), next_token), 1e-3)
