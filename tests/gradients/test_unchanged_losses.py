"""A loss as it was written for one process is exact, and most need no more than counting."""

import copy
import queue
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from losses import ACROSS_ROWS, EXACT, errors, flat, loss_of, network, ragged
from support import (
    assert_matches,
    assert_same_bits,
    close,
    mse,
    per_block,
    plain,
    rows,
    run,
    state_of,
    training,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, default_collate

import ddpfn
from ddpfn import with_audit, with_no_sync
from ddpfn.gradients.sample import sample
from ddpfn.testing import assert_equivalent, simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
DATA = ragged()
SPLITS = [(1, 1), (1, 3), (2, 1), (3, 2), (2, 99), (7, 1)]
TOKENS = loss_of(EXACT["ignore_index"])
MIXED = loss_of(*(EXACT[n] for n in ("ignore_index", "selected", "L2")), factors=[1, 0.3, 2])


def assert_exact(loss, world, micro, *more, runner=simulate, model=None, data=DATA, size=5):
    model, losses = model or network(), []
    expected = plain(model, DataLoader(data, size), loss, losses=losses)
    result = runner(training(model, data, size, with_no_sync(micro), *more, loss=loss), world)
    assert_matches(result.state, expected)
    close([row["loss"] for row in result.history], losses)
    return result


def took_the_plan_whole(result):
    return any(one.kind == "split calls" for one in result.collectives)


@pytest.mark.parametrize("name", EXACT)
def test_exact_with_no_change_and_no_warning(name):
    model = network()
    results = [assert_exact(loss_of(EXACT[name]), *split, model=model) for split in SPLITS]
    close([r.metrics["loss"] for r in results], [results[0].metrics["loss"]] * len(SPLITS))
    assert not any(map(took_the_plan_whole, results))


@pytest.mark.parametrize("seed", range(25))
def test_random_sums_of_terms_are_exact_also_with_one_across_rows(seed):
    draw = random.Random(seed)
    terms = draw.sample(list(EXACT.values()), draw.randint(2, 4))
    factors, split = [draw.uniform(-0.5, 1) for _ in terms], draw.choice(SPLITS[1:])
    assert_exact(loss_of(*terms, factors=factors), *split)
    across = draw.choice(list(ACROSS_ROWS.values()))
    assert_exact(loss_of(*terms, across, factors=[*factors, draw.uniform(0.5, 1)]), *split, size=8)


@pytest.mark.parametrize("loss", [TOKENS, MIXED], ids=["one term", "three"])
@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("how", ["shm", "gloo", "ddp", "fsdp"])
def test_on_real_ranks_and_under_wrappers(loss, micro, how):
    wrap = {"ddp": [ddpfn.wrap_with(DDP)], "fsdp": [ddpfn.wrap_with(fully_shard)]}.get(how, [])
    backend = "gloo" if how == "gloo" else None
    assert_exact(loss, 3, micro, *wrap, runner=lambda *a: run(*a, backend=backend), size=4)


def test_large_sharded_weights_are_not_gathered_for_the_audit():
    model, wrap = network(nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 6)), fully_shard
    assert_exact(MIXED, 2, 2, ddpfn.wrap_with(wrap), runner=run, model=model)
    across = loss_of(ACROSS_ROWS["contrastive"])
    assert_exact(across, 2, 1, ddpfn.wrap_with(wrap), runner=run, model=model)


@pytest.mark.parametrize("name", ["ignore_index", "masked mean", "in place", "L2", "sum / 2 / len"])
def test_compiled(name):
    torch.compiler.reset()
    loss = loss_of(EXACT[name], EXACT["class weights"], factors=[1, 0.5])
    assert_exact(loss, 1, 5, ddpfn.with_compile(backend="aot_eager", fullgraph=True), size=5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast(dtype):
    model, cast = network().float(), ddpfn.with_autocast(dtype)
    state = simulate(training(model, DATA, 14, cast, with_no_sync(3), loss=TOKENS), 2).state
    expected = plain(model, DataLoader(DATA, 14), TOKENS)
    for name, param in expected.named_parameters():
        change = param - model.get_parameter(name)
        assert (state.params[name] - param).norm() < 0.03 * change.norm()


def test_a_batch_with_no_targets_moves_nothing():
    data, model = ragged([0, 0, 0, 0, 3, 0, 1, 0]), network()
    for name in ("ignore_index", "masked mean", "selected"):
        loss = loss_of(EXACT[name])
        expected = plain(model, list(DataLoader(data, 4))[1:], loss)
        for world, micro in SPLITS:
            step = training(model, data, 4, with_no_sync(micro), loss=loss)
            assert_matches(simulate(step, world).state, expected)


def scalars(model, batch):
    out = model(batch["x"])
    right = out.argmax(-1) == batch["y"]
    return F.cross_entropy(*flat(out, batch)), {
        "accuracy": right.sum() / batch["mask"].sum().double(),
        "selected": right[batch["mask"]].double().mean().item(),
        "right": right.sum(),
        "rows": len(out),
        "error": errors(out, batch).mean(),
        "rate": 0.1,
    }


@pytest.mark.parametrize("world", [1, 2, 6])
def test_scalar_metrics_and_evaluation_are_counted_in_the_same_way(world):
    def by_hand(batch):
        loss, values = scalars(model, batch)
        return {key: float(value) for key, value in {"loss": loss.detach(), **values}.items()}

    model = network().requires_grad_(False)
    parts = ddpfn.with_state(ddpfn.TrainState.create(model)), ddpfn.with_sharded_sampler(DATA, 5)
    result = simulate(ddpfn.compose(ddpfn.eval_step(scalars), *parts), world)
    close(result.history, list(map(by_hand, DataLoader(DATA, 5))))
    whole = by_hand(default_collate(list(DATA)))
    for key in ("loss", "accuracy", "selected", "error"):
        close(result.metrics[key], whole[key])


def test_a_harmless_first_batch_does_not_hide_a_fault():
    data = ragged([6] * 24)
    for column in data.datasets.values():
        column[:12] = column[0]
    assert_exact(loss_of(ACROSS_ROWS["root of a mean"]), 2, 1, data=data, size=4)


def test_pairs_need_the_plan_whole_only_where_slices_cut_them_apart():
    def preference(m, out, b):
        score = out.mean((1, 2))
        return -F.logsigmoid(score[0::2] - score[1::2]).mean()

    def padded(m, out, b):
        pairs = F.pad(out.mean((1, 2)), (0, len(out) % 2)).view(-1, 2)
        return -F.logsigmoid(pairs[:, 0] - pairs[:, 1]).mean()

    data = ragged([6] * 16)
    assert not took_the_plan_whole(assert_exact(loss_of(preference), 2, 2, data=data, size=8))
    assert not took_the_plan_whole(assert_exact(loss_of(padded), 2, 1, data=data, size=8))
    assert_exact(loss_of(padded), 1, 3, data=data, size=8)
    assert took_the_plan_whole(assert_exact(loss_of(padded), 2, 1, data=ragged([6] * 22), size=8))


NOISY = {
    "dropout": lambda m, out, b: F.cross_entropy(*flat(F.dropout(out), b)),
    "noise": lambda m, out, b: errors(out + torch.randn_like(out), b).mean(),
    "random mask": lambda m, out, b: errors(out, b)[torch.rand(out.shape[:2]) < 0.8].mean(),
    "time steps": lambda m, out, b: (errors(out, b).T * torch.randint(9, [len(out)])).mean(),
    "mixup": lambda m, out, b: errors(out.lerp(out[torch.randperm(len(out))], 0.3), b).mean(),
    "sampled": lambda m, out, b: (
        -(d := torch.distributions.Categorical(logits=out)).log_prob(d.sample()).mean()
    ),
    "NumPy": lambda m, out, b: errors(
        out + torch.tensor(np.random.rand(*out.shape)).to(out), b
    ).mean(),
    "attention": lambda m, out, b: F.scaled_dot_product_attention(
        out, out, out, dropout_p=0.5
    ).mean(),
}


@pytest.mark.parametrize("name", NOISY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_false_alarm_from_random_numbers_or_rounding(name, dtype):
    model = network(nn.LayerNorm(6), nn.Dropout(), nn.ReLU()).to(dtype)
    loss = loss_of(NOISY[name], EXACT["L2"], factors=[1, 1])
    for world, micro in SPLITS[1:4]:
        step = training(model, DATA, 7, with_no_sync(micro), loss=loss, epochs=3)
        result = simulate(step, world)
        assert result.state.step == 6 and not took_the_plan_whole(result)


def test_dropout_hides_no_fault_and_batchnorm_is_none():
    whitened = loss_of(ACROSS_ROWS["whitened"])
    assert took_the_plan_whole(simulate(training(network(nn.Dropout()), DATA, 5, loss=whitened), 2))
    assert not took_the_plan_whole(assert_exact(TOKENS, 2, 1, model=network(nn.BatchNorm1d(6))))


@pytest.mark.filterwarnings("ignore:The step draws from its own generator")
def test_the_audit_leaves_no_trace():
    import torchmetrics

    def loss(model, batch):
        total.update(batch["label"].double())
        seen.append(len(batch["x"]))
        value = TOKENS(model, batch) * torch.rand((), generator=generator)
        batch["target"].add_(1)
        return value + batch["target"].mean() * model[1].bias[0]

    results = []
    for audit in (True, False):
        torch.manual_seed(0)
        total, seen, generator = torchmetrics.SumMetric(), [], torch.Generator().manual_seed(0)
        step = training(network(nn.Dropout()), DATA, 5, with_audit(audit), loss=loss)
        results.append((simulate(step, 2), total.compute(), seen))
    assert_same_bits(results[0][0].state, results[1][0].state)
    assert results[0][1:] == results[1][1:] and results[0][0].history == results[1][0].history


def test_one_term_takes_no_second_forward_and_no_backward_has_more_rows_than_a_slice(capsys):
    def loss(model, batch):
        if (value := TOKENS(model, batch)).requires_grad:
            print(len(batch["x"]))
        return value

    def sizes(*more):
        simulate(training(network(), DATA, 7, with_no_sync(2), *more, loss=loss, epochs=20), 1)
        return list(map(int, capsys.readouterr().out.split()))

    assert sizes(with_audit(False)) == [4, 3] * 40
    assert max(audited := sizes()) == 4 and len(audited) == 80 + 4 * 3 + 2


def test_the_audit_compares_a_large_gradient_and_does_not_keep_it():
    def right(model, batch):
        held.put(model[2].weight.grad is not None)
        return mse(model, batch)

    def wrong_in_its_gradient_alone(model, batch):
        spread = model(batch[0]).var(correction=0)
        return mse(model, batch) * 0 + spread - spread.detach()

    model = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 600), nn.Linear(600, 2))
    model, data = model.double().requires_grad_(False), rows(23)
    model[2].weight.requires_grad_()
    held = queue.Queue()  # The audit would put a list back as it was.
    assert_exact(right, 2, 1, model=model, data=data, size=9)
    assert set(held.queue) == {False}
    assert_exact(wrong_in_its_gradient_alone, 2, 1, model=model, data=data, size=9)


def test_a_sample_of_a_sample_is_that_sample():
    once = sample(torch.randn(30, 70))
    assert torch.equal(sample(once), once)


def test_counts_on_a_device_are_read_once_a_step(monkeypatch):
    """Here they stay tensors, as they do where reading one would wait."""
    for module in ("terms", "counting", "shortcut"):
        keep = lambda value: value.detach().double() if torch.is_tensor(value) else value  # noqa: E731
        monkeypatch.setattr(f"ddpfn.loss.{module}.wide", keep)
    for name in ("ignore_index", "masked mean", "clamped count"):
        assert_exact(loss_of(EXACT[name]), 2, 3)
    assert_exact(loss_of(EXACT["masked mean"], EXACT["L2"], factors=[1, 1]), 2, 3)
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append(1) or tolist(self))
    step = ddpfn.compose(ddpfn.train_step(TOKENS), with_no_sync(4), with_audit(False))
    step(state_of(network()), default_collate(list(DATA)))
    assert len(reads) == 1


def test_with_audit_off_the_trace_still_counts_and_nothing_is_told():
    assert_exact(MIXED, 3, 2, with_audit(False))
    step = training(network(), DATA, 5, with_audit(False), loss=loss_of(ACROSS_ROWS["dice"]))
    assert simulate(step, 2).state.step == 3


def test_a_direct_call_with_micro_batches():
    state, batch = state_of(model := network()), default_collate(list(DATA))
    for name in ("sum / constant", "sum / 2 / len", "sum of means", "selected"):
        new, _ = with_no_sync(3)(ddpfn.train_step(loss := loss_of(EXACT[name])))(state, batch)
        assert_matches(new, plain(model, [batch], loss))
    new, _ = with_no_sync(3)(ddpfn.train_step(loss := loss_of(ACROSS_ROWS["dice"])))(state, batch)
    assert_matches(new, plain(model, [batch], loss))


@pytest.mark.parametrize("split", SPLITS[1:4])
def test_a_count_that_the_collate_fn_took(split):
    def collate(samples):
        return {**(batch := default_collate(samples)), "n": batch["mask"].sum()}

    loss = loss_of(lambda m, out, b: F.cross_entropy(*flat(out, b), reduction="sum") / b["n"])
    model, data = network(), ragged([3, 3, 3, 3, 1, 2, 6, 5, 4, 1, 2, 2])
    step = training(model, data, 6, with_no_sync(split[1]), loss=loss, collate_fn=collate)
    expected = plain(model, DataLoader(data, 6, collate_fn=collate), loss)
    assert_matches(simulate(step, split[0]).state, expected)


def clip(m, out, b, gather=ddpfn.all_gather, total=ddpfn.all_sum):
    logits = gather(out[:, 0]) @ gather(out[:, 1]).T * m[0].weight[0, 0].exp()
    labels = torch.arange(len(logits))
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def summed_dice(m, out, b, gather=ddpfn.all_gather, total=ddpfn.all_sum):
    p = out.sigmoid()
    both, either = total(((p * b["target"]).sum(), (p + b["target"]).sum()))
    return 1 - 2 * both / either + F.cross_entropy(*flat(out, b))


def chained(m, out, b, gather=ddpfn.all_gather, total=ddpfn.all_sum):
    rows = total(len(out))
    centred = out - total(out.sum(0)) / rows
    scaled = centred / (total(centred.square().sum(0)) / rows + 1).sqrt()
    return errors(scaled, b).mean() + (gather(scaled).amax(0) * scaled).mean()


@pytest.mark.parametrize("term", [clip, summed_dice, chained])
@pytest.mark.parametrize("how", ["audited", "unaudited", "ddp", "fsdp", "blocks"])
def test_collectives_in_a_loss_are_exact_under_with_no_sync(term, how):
    def loss(model, batch):
        assert len(batch["x"]) <= 3
        return loss_of(term)(model, batch)

    model, losses, same = network(), [], lambda x: x
    whole = loss_of(lambda *a: term(*a, gather=same, total=same))
    expected = plain(model, DataLoader(DATA, 6), whole, losses=losses)
    wrap = {"ddp": DDP, "fsdp": fully_shard, "blocks": per_block}.get(how)
    more = ddpfn.wrap_with(wrap) if wrap else with_audit(how == "audited")
    for world, micro in [(3, 2)] if wrap else [(1, 2), (1, 6), (3, 2), (2, 1)]:
        step = training(model, DATA, 6, with_no_sync(micro), more, loss=loss)
        result = (run if wrap else simulate)(step, world)
        assert_matches(result.state, expected)
        close([row["loss"] for row in result.history], losses)


@pytest.mark.parametrize("audit", [True, False])
@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("call", ["all_reduce", "all_gather"])
def test_a_loss_that_calls_torch_distributed_is_told_and_never_hangs(call, micro, audit):
    def ported(m, out, b):
        if call == "all_gather":
            import torch.distributed.nn.functional as differentiable

            return torch.cat(differentiable.all_gather(out.mean(0))).square().mean()
        dist.all_reduce(count := b["mask"].sum())
        return (errors(out, b) * b["mask"]).sum() / count * dist.get_world_size()

    step = training(
        network(), DATA, 4, with_no_sync(micro), with_audit(audit), loss=loss_of(ported)
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert run(step, 3, timeout=60).state.step == 4
    assert sum("calls torch.distributed itself" in str(w.message) for w in caught) == audit


def test_assert_equivalent_holds_random_draws_still():
    def step(name, *more):
        loss = loss_of((EXACT | ACROSS_ROWS)[name])
        return training(network(nn.Dropout()), DATA, 5, *more, loss=loss)

    for more in ([], [ddpfn.with_virtual_ranks(3)]):
        assert_equivalent(step("ignore_index", *more))
        assert_equivalent(step("contrastive", *more))
    with pytest.raises(AssertionError, match="across rows"):
        assert_equivalent(step("contrastive", ddpfn.with_local_statistics()))


def test_a_resume_repeats_the_bits_of_a_loss_with_several_terms(tmp_path):
    model = network(nn.Dropout()).float()

    def go(*more, **options):
        loss = loss_of(EXACT["ignore_index"], EXACT["L2"], factors=[1, 1])
        return simulate(
            training(copy.deepcopy(model), DATA, 5, with_no_sync(2), *more, loss=loss, **options), 2
        )

    go(saves := ddpfn.with_checkpoints(tmp_path, every=1), steps=2)
    assert_same_bits(go(saves, epochs=2).state, go(epochs=2).state)


@pytest.mark.parametrize("world", [1, 2])
def test_a_loss_of_one_mean_that_gains_a_term_and_a_metric_later(world):
    def loss(model, batch):
        value = F.cross_entropy(*flat(out := model(batch["x"]), batch))
        if model[1].bias[0] == first:
            return value
        return value + errors(out, batch)[batch["mask"]].mean(), {"rows": len(out)}

    model = network()
    first = model[1].bias[0].item()
    expected = plain(
        model, DataLoader(DATA, 5), lambda *a: r[0] if type(r := loss(*a)) is tuple else r
    )
    result = simulate(training(model, DATA, 5, with_no_sync(2), loss=loss), world)
    assert_matches(result.state, expected)
    assert [row.get("rows") for row in result.history] == [None, 5, 4]
