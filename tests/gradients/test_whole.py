"""A loss across rows, unchanged, gives the answer of plain PyTorch, or the run stops."""

import queue

import pytest
import torch
from losses import ACROSS_ROWS, EXACT, errors, flat, loss_of, network, ragged
from support import (
    F64,
    assert_matches,
    batches_of,
    close,
    every_transport,
    mlp,
    mse,
    per_block,
    plain,
    rows,
    run,
    state_of,
    training,
    validating,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

import ddpfn
from ddpfn import SplitError, with_no_sync
from ddpfn.testing import simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
DATA = ragged()
SPLITS = [(1, 3), (2, 1), (3, 2), (2, 99), (7, 1)]
CONTRASTIVE = loss_of(ACROSS_ROWS["contrastive"])


def assert_exact(loss, world, micro, *more, runner=simulate, model=None, data=DATA, size=6):
    model, losses = model or network(), []
    expected = plain(model, DataLoader(data, size), loss, losses=losses)
    result = runner(training(model, data, size, with_no_sync(micro), *more, loss=loss), world)
    assert_matches(result.state, expected)
    close([row["loss"] for row in result.history], losses)
    return result


@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_exact_and_quiet_with_no_change(name):
    loss, model = loss_of(ACROSS_ROWS[name]), network()
    results = [assert_exact(loss, *split, model=model) for split in [(1, 1), *SPLITS]]
    close([r.metrics["loss"] for r in results], [results[0].metrics["loss"]] * len(results))


@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("how", ["shm", "gloo", "ddp", "fsdp", "blocks"])
def test_on_real_ranks_and_under_wrappers(how, micro):
    wrapper = {"ddp": DDP, "fsdp": fully_shard, "blocks": per_block}.get(how)
    more, backend = [ddpfn.wrap_with(wrapper)] if wrapper else [], "gloo" if how == "gloo" else None
    assert_exact(CONTRASTIVE, 3, micro, *more, runner=lambda *a: run(*a, backend=backend))


class Noting(nn.Linear):
    """It puts the rows of each call in a queue, which no audit puts back."""

    sizes = queue.Queue()

    def forward(self, x):
        self.sizes.put((ddpfn.core.context.current().run.active, len(x)))
        return super().forward(x)


@pytest.mark.parametrize(("world", "micro", "each"), [(3, 1, [4] * 3), (2, 3, [2] * 12)])
def test_each_rank_runs_the_model_only_on_its_slices(world, micro, each):
    Noting.sizes.queue.clear()
    model = network(Noting(6, 6))
    simulate(training(model, ragged([6] * 12), 12, with_no_sync(micro), loss=CONTRASTIVE), world)
    # Under with_no_sync, each slice is run again in backward.
    assert [size for is_real, size in Noting.sizes.queue if is_real] == each


def test_with_no_sync_keeps_the_activations_of_one_slice():
    live, most = set(), queue.Queue()

    class Activation:
        def __init__(self, rows):
            live.add(key := (id(self), rows))
            self.key = key
            if ddpfn.core.context.current().run.active:
                most.put(sum(rows for _, rows in live))

        def __del__(self):
            live.discard(self.key)

    class Large(nn.Module):
        def forward(self, x):
            kept = x.tanh()
            kept.untyped_storage().mark = Activation(len(x))  # It lasts as long as the memory.
            return kept * kept

    def peak(micro):
        most.queue.clear()
        step = training(
            network(Large()), ragged([6] * 16), 16, with_no_sync(micro), loss=CONTRASTIVE
        )
        simulate(step, 1)
        return max(most.queue)

    assert (peak(1), peak(4)) == (16, 4)


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Stashing(nn.Linear):
    def forward(self, x):
        self.balance = x.softmax(-1).mean((0, 1)).square().sum()
        return super().forward(x)


def test_a_layer_that_looks_across_rows_is_left_whole():
    for split in SPLITS:
        assert_exact(loss_of(EXACT["selected"]), *split, model=network(Centring(6, 6)))
        loss = loss_of(lambda m, out, b: errors(out, b).mean() + m[2].balance)
        assert_exact(loss, *split, model=network(Stashing(6, 6)))


class Recurrent(nn.Module):
    """Its rows lie along the second dimension, and a mask is as long as some batches are."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 4)
        self.attend, self.lstm = nn.MultiheadAttention(4, 2), nn.LSTM(4, 4)

    def encode(self, tokens):
        x, mask = self.embed(tokens.T), torch.ones(6, 6, dtype=torch.bool).triu(1)
        _, (last, _) = self.lstm(self.attend(x, x, x, attn_mask=mask)[0])
        return self.head(last[0])


def test_time_major_layers_and_a_method_other_than_forward(capsys):
    def loss(model, batch):
        features = model.encode(batch["x"])
        return F.cross_entropy(features @ features.T, torch.arange(len(features)))

    assert_exact(loss, 2, 2, model=Recurrent().double(), runner=lambda *a: run(*a, progress=True))
    shown = capsys.readouterr().err
    assert shown.count("the calls of attend, embed, head, lstm.") == 1 and "all_gather" in shown


@pytest.mark.parametrize("split", SPLITS)
def test_a_loss_that_works_only_on_a_whole_batch(split):
    def fixed(m, out, b):
        scores = (out[:, 0] @ out[:, 1].T).masked_fill(torch.eye(40, dtype=torch.bool), -9)
        return F.cross_entropy(scores, torch.arange(40).roll(1))

    assert_exact(loss_of(fixed), *split, data=ragged([6] * 80), size=40)


@pytest.mark.parametrize("world", [4, 8])
def test_triplets_that_no_share_has(world):
    def hardest_triplets(model, batch):
        x, label = batch
        distances, same = torch.cdist(*[model(x)] * 2), label[:, None] == label
        valid = (same & ~torch.eye(len(x), dtype=torch.bool))[:, :, None] & ~same[:, None]
        margins = (distances[:, :, None] - distances[:, None] + 1).relu()
        return (margins * valid).sum() / valid.sum().clamp(min=1)

    data = TensorDataset(rows(16).tensors[0], torch.arange(16) % 4)
    assert_exact(hardest_triplets, world, 1, model=mlp(), data=data, size=8)


@pytest.mark.parametrize("split", SPLITS)
def test_metrics_across_rows_in_training_and_validation(split):
    def loss(model, batch):
        out = model(batch["x"])
        error = errors(out, batch)
        return F.cross_entropy(*flat(out, batch)), {
            "rmse": error.mean().sqrt(),
            "top": error.max(),
            "rows": ddpfn.Sum(len(out)),
            "error": ddpfn.Mean.of(error, batch["mask"]),
            "worst": ddpfn.Max(error),
            "labels": ddpfn.Gather(batch["label"]),
        }

    def result(world, micro):
        step = training(model, DATA, 6, with_no_sync(micro), validating(loss, DATA), loss=loss)
        return simulate(step, world)

    model = network()
    got, one = result(*split), result(1, 1)
    first = loss(model, default_collate([DATA[n] for n in range(6)]))[1]
    close([got.history[0][k] for k in ("rmse", "top")], [first[k].item() for k in ("rmse", "top")])
    close((got.history, got.metrics), (one.history, one.metrics))
    assert got.metrics["rows"] == 14 and got.metrics["labels"].equal(DATA.datasets["label"])


def test_a_draw_in_the_loss_is_shared_and_dropout_differs_by_slice():
    def loss(model, batch):
        out = model(torch.ones_like(batch[0]))
        if ddpfn.core.context.current().run.active:
            seen.put((out.detach(), torch.rand(())))
        return (out @ out.T).logsumexp(1).mean()

    seen = queue.Queue()
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout())
    simulate(training(model.double(), rows(4), 4, with_no_sync(2), loss=loss), 2)
    (out, draw), (other_out, other_draw) = seen.queue
    assert draw == other_draw and out.equal(other_out) and len((out == 0).unique(dim=0)) == 4


def test_the_gradient_under_dropout_is_that_of_the_masks_that_the_loss_saw():
    def loss(model, batch):
        out = model(batch[0])
        seen.put(out.detach())
        return (out @ out.T).logsumexp(1).mean()

    seen, batch = queue.Queue(), rows(7)[:]
    model = nn.Sequential(nn.Linear(4, 9), nn.Dropout()).double()
    new, _ = with_no_sync(3)(ddpfn.train_step(loss))(state_of(model), batch)
    mask = (seen.queue[-1] != 0) * 2
    assert_matches(new, plain(model, [batch], lambda m, b: loss(lambda x: m[0](x) * mask, b)))


@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("where", ["round the model", "inside it", "inside, reentrant"])
def test_activation_checkpointing(where, micro):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant="reentrant" in where)

    def loss(model, batch):
        wraps = where == "round the model"
        out = checkpoint(model, batch[0], use_reentrant=False) if wraps else model(batch[0])
        return F.cross_entropy(out @ batch[1].T, torch.arange(len(out)))

    model = Checkpointed(nn.Linear(4, 4), mlp()).double()
    assert_exact(loss, 3, micro, model=model, data=rows(14))


@pytest.mark.parametrize("micro", [1, 2])
def test_under_autocast(micro):
    model, cast = network().float(), ddpfn.with_autocast()
    state = simulate(
        training(model, DATA, 14, cast, with_no_sync(micro), loss=CONTRASTIVE), 3
    ).state
    for name, param in plain(model, DataLoader(DATA, 14), CONTRASTIVE).named_parameters():
        assert (state.params[name] - param).norm() < 0.05 * (
            param - model.get_parameter(name)
        ).norm()


@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("by_hand", [False, True])
def test_compiled(by_hand, micro):
    def backend(graph, inputs):
        graphs.put(graph.code)
        return graph.forward

    torch.compiler.reset()
    graphs = queue.Queue()
    if by_hand:
        assert_exact(torch.compile(CONTRASTIVE, backend="aot_eager"), 2, micro)
    else:
        model = Towers()
        more = ddpfn.with_compile(backend=backend, fullgraph=True)
        assert_exact(CONTRASTIVE, 2, micro, more, model=model)
        assert any("embedding" in code for code in graphs.queue)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, x):
        return self.inner(x)


def test_batchnorm_inside_a_split_call_with_an_empty_rank():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]) @ batch[1].T, torch.arange(len(batch[0])))

    assert_exact(loss, 3, 1, model=mlp(nn.BatchNorm1d(6)), data=rows(14))
    with pytest.raises(SplitError, match=r"BatchNorm.*with_local_statistics"):
        assert_exact(loss, 3, 2, model=mlp(nn.BatchNorm1d(6)), data=rows(14))


@every_transport
def test_past_the_limit_it_stops_before_it_gathers(runner):
    class Logits(nn.Linear):
        def forward(self, x):  # A view, which takes no memory until it is gathered.
            return super().forward(x)[:, :1].expand(-1, 20_000)

    def loss(model, batch):
        return model(batch[0])[:, 0].square().mean().sqrt()

    step = training(Logits(4, 2).double(), rows(20_000), 20_000, loss=loss)
    with pytest.raises(SplitError, match=r"% off.* 3.0 GiB .* 2 GiB.*all_gather.*local_statistics"):
        runner(step, 2)


def test_with_local_statistics_is_what_ddp_computes():
    def by_shares(model, batch):
        shares = (
            {key: value[at] for key, value in batch.items()} for at in (slice(4), slice(4, 7))
        )
        return sum(CONTRASTIVE(model, one) * len(one["x"]) / 7 for one in shares)

    model, local = network(), ddpfn.with_local_statistics()
    state = simulate(training(model, DATA, 7, local, loss=CONTRASTIVE), 2).state
    assert_matches(state, plain(model, DataLoader(DATA, 7), by_shares))


def test_with_batches_joins_shares_or_stops_after_saving(tmp_path):
    def loss(model, batch):
        out = model(batch).mean(1)
        return F.cross_entropy(out @ out.T, torch.arange(len(out)))

    def shares(shard):
        yield tokens[shard.rank * 3 :][:3]
        yield tokens[:3, : 6 - shard.rank]

    model, tokens = network(), DATA.datasets["x"]
    parts = ddpfn.with_state(state_of(model)), ddpfn.with_checkpoints(tmp_path, every=9)
    step = ddpfn.compose(ddpfn.train_step(loss), ddpfn.with_batches(shares), *parts)
    with pytest.raises(SplitError, match=r"cannot be joined.*\(3, 5\) and \(3, 6\)") as caught:
        simulate(step, 2)
    assert_matches(caught.value.result.state, plain(model, [tokens[:6]], loss))
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000001"]


@pytest.mark.parametrize("name", ["dice", "root of a mean"])
def test_a_function_of_a_sum_is_seen_however_alike_the_rows_are(name):
    data = ragged([6] * 12)
    for column in data.datasets.values():
        column[:] = column[0].clone()
    data.datasets["target"] += 1e-5 * torch.rand(12, 6, 5)
    data.datasets["target"][8:] *= 0.1  # The third step is not audited.
    data.datasets["target"][11:] *= 9
    assert_exact(loss_of(ACROSS_ROWS[name]), 2, 1, data=data, size=4)


def late(change):
    """`change` is told whether it is step 8 or later, which no routine audit sees."""

    def loss(model, batch):
        x, y, step = batch
        out = model(x)
        return change(out, y, int(step[0]) >= 8, int(step[0]))

    return loss


def across(out, y):
    return F.cross_entropy(out @ y.T, torch.arange(len(out)))


def weighted(out, y, on, step):
    weights = y[:, 0].abs()
    return ((out - y).square().sum(1) * (weights / weights.mean() if on else weights)).mean()


def five_terms(out, y, on, step):
    loss = F.mse_loss(out, y)
    loss = loss + out.abs().mean() if step > 5 else loss
    loss = loss + out.square().sum() / 9 if step > 6 else loss
    loss = loss + out.cos().mean() if step > 7 else loss
    loss = loss + out.sin().mean() if step > 8 else loss
    return loss + across(out, y) if step > 9 else loss


LATE = {
    "a plain weight of 0": lambda out, y, on, _: F.mse_loss(out, y) + on * across(out, y),
    "a weight that is a tensor": lambda out, y, on, _: (
        F.mse_loss(out, y) + torch.tensor(float(on)) * across(out, y)
    ),
    "a warm-up": lambda out, y, on, step: F.mse_loss(out, y) + step / 9 * across(out, y),
    "a fifth term": five_terms,
    "normalised weights": weighted,
}


def dividing(after):
    def change(out, y, on, step):
        total = (out - y).square().sum() * 0.1
        return total / len(out) if on == after else total

    return change


LATE |= {"gains a divisor": dividing(True), "loses a divisor": dividing(False)}


@pytest.mark.parametrize("name", LATE)
@pytest.mark.parametrize("split", [(2, 1), (3, 2)])
def test_a_loss_that_changes_its_form_is_exact_from_that_step(name, split):
    data = TensorDataset(*rows(84).tensors, torch.arange(84) // 7)
    assert_exact(late(LATE[name]), *split, model=mlp(), data=data, size=7)


def test_a_fault_that_only_a_later_audit_finds_warns_of_the_steps_in_doubt():
    data, model = rows(24), mlp()
    for column in data.tensors:
        column[:8] = column[0].clone()

    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1] - batch[1].mean(0))

    with pytest.warns(ddpfn.SplitWarning, match="exact from here on, but its last 3 steps"):
        simulate(training(model, data, 4, loss=loss), 2)


def making(divisor):
    def loss(model, batch):
        return (model(batch[0]) - batch[1]).square().sum() / (divisor or len(batch[0]))

    return loss


@pytest.mark.parametrize("anew", [False, True])
def test_two_losses_from_one_factory_have_a_plan_each(anew):
    def step(state, batch):
        for loss in [making(0), making(20)] if anew else both:
            state, metrics = ddpfn.train_step(loss)(state, batch)
        return state, metrics

    both, model, data = [making(0), making(20)], mlp(), rows(56)
    twice = [batch for batch in batches_of(data, 7) for _ in both]
    order = iter(both * 8)
    expected = plain(model, twice, lambda model, batch: next(order)(model, batch))
    validations = [
        ddpfn.with_validation(
            ddpfn.with_sharded_sampler(data, 56)(ddpfn.eval_step(fn)), prefix=name
        )
        for name, fn in zip("ab", both, strict=True)
    ]
    parts = ddpfn.with_state(state_of(model)), ddpfn.with_sharded_sampler(data, 7), *validations
    result = simulate(ddpfn.compose(step, *parts), 3)
    assert_matches(result.state, expected)
    close(
        [result.metrics[k] for k in ("aloss", "bloss")], [f(expected, data[:]).item() for f in both]
    )
    assert not [one for one in result.collectives if one.kind == "split calls"]


def test_a_loss_that_is_made_anew_at_each_step_keeps_its_plan():
    def step(state, batch):
        def loss(model, batch):
            calls.put(state.step)
            return mse(model, batch) * (1 + state.step)

        return ddpfn.train_step(loss)(state, batch)

    calls, data = queue.Queue(), ddpfn.with_sharded_sampler(rows(40), 4)
    simulate(ddpfn.compose(step, ddpfn.with_state(state_of(mlp())), data), 2)
    assert [list(calls.queue).count(n) for n in (2, 3, 5, 6, 7, 8, 9)] == [2] * 7


class Centre(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("centre", torch.zeros(6, dtype=F64))

    def forward(self, x):
        out, x = x - self.centre, x.detach()
        if self.how == "all_sum":
            self.centre = self.centre.lerp(ddpfn.all_sum(x.sum(0)) / ddpfn.all_sum(len(x)), 0.3)
        elif self.how == "mean":
            self.centre.lerp_(x.mean(0), 0.3)
        elif self.how == "largest":
            self.centre = torch.maximum(self.centre, x.amax(0))
        else:
            self.centre += len(x) / 50
        return out


BUFFERS = {
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    **{how: lambda how=how: Centre(how) for how in ("all_sum", "mean", "largest", "count")},
}


@pytest.mark.parametrize("name", BUFFERS)
@pytest.mark.parametrize("split", SPLITS)
def test_a_buffer_that_a_forward_writes_to(name, split):
    assert_exact(mse, *split, model=mlp(BUFFERS[name]()), data=rows(20))


@pytest.mark.parametrize("split", SPLITS)
def test_a_queue_that_is_filled_from_all_gather(split):
    def loss(model, batch):
        keys = ddpfn.all_gather(batch[1])
        assert len(keys) == 12
        value = (model(batch[0]) @ model.queue.T).logsumexp(1).mean()
        model.queue = torch.cat([keys, model.queue])[:24]
        return value

    (model := mlp()).register_buffer("queue", torch.randn(24, 2, dtype=F64))
    assert_exact(loss, *split, model=model, data=rows(48), size=12)
