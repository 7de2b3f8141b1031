"""`on_ranks` and `batches`: a loop of the user's gives what it gives in plain PyTorch."""

import copy
import functools
import gc
import threading
import time
import weakref

import pytest
import torch
from support import (
    F64,
    Box,
    assert_matches,
    assert_no_process_left,
    batches_of,
    close,
    functional_step,
    mlp,
    mse,
    per_block,
    plain,
    report,
    rows,
    sgd,
    state_of,
    two_lines,
    wait_until,
)
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import ddpfn
from ddpfn.testing import simulate

launch = functools.partial(ddpfn.on_ranks, device="cpu")
both = pytest.mark.parametrize("ranks", [launch, simulate], ids=["processes", "simulated"])


def mine(batch):
    return [column[ddpfn.rank() :: ddpfn.world_size()] for column in batch]


def looping(model, step, each=lambda batch: batch, read=iter):
    def main():
        state = state_of(model)
        for batch in read(ddpfn.batches(step)):
            state, _ = step(state, each(batch))
        return state

    return main


def fed(*transforms, loss=mse, data=None, size=7, **options):
    feed = ddpfn.with_sharded_sampler(rows(23) if data is None else data, size, **options)
    return ddpfn.compose(ddpfn.train_step(loss), feed, *transforms)


@pytest.mark.parametrize(
    "ranks", [launch, functools.partial(launch, backend="gloo"), simulate, lambda main, _: main()]
)
def test_a_loop_over_batches_gives_the_reference(ranks):
    model = mlp()
    state = ranks(looping(model, fed(ddpfn.with_no_sync(2), epochs=2)), 3)
    assert_matches(state, plain(model, batches_of(rows(23), 7, epochs=2)))
    assert state.step == 8


@both
@pytest.mark.parametrize("kind", ["built in", "plain function", "made anew", "old state"])
def test_any_loader_and_any_step_will_do(ranks, kind):
    def on_the_old_state(state, batch):
        return state.apply_gradients(ddpfn.grad(mse)(state, batch)[1]), {}

    step = {
        "built in": ddpfn.train_step(mse),
        "plain function": two_lines,
        "made anew": lambda *given: ddpfn.train_step(lambda m, b: mse(m, b))(*given),
        "old state": on_the_old_state,
    }[kind]
    model, batches = (
        mlp(nn.BatchNorm1d(6)) if kind != "old state" else mlp(),
        batches_of(rows(23), 7),
    )

    def main():
        state = state_of(model)
        for batch in batches * 3:  # The last leaves a rank without rows.
            state, _ = step(state, mine(batch))
        return state

    assert_matches(ranks(main, 3), plain(model, batches * 3))


def test_a_step_that_is_made_anew_is_not_audited_for_ever():
    calls = []

    def main():
        state = state_of(mlp())
        for _ in range(19):
            calls.clear()
            step = ddpfn.train_step(lambda model, batch: calls.append(1) or mse(model, batch))
            state, _ = step(state, mine(rows(8)[:]))
            ddpfn.all_sum(0)

    simulate(main, 2)
    assert len(calls) <= 2


@both
def test_ranks_start_from_rank_0s_weights(ranks, tmp_path):
    def main():
        torch.manual_seed(ddpfn.rank())
        state = state_of(mlp())
        first = ddpfn.all_gather(state.to_module()[0].weight[:1].detach())
        ddpfn.eval_step(mse)(state, mine(rows(5)[:]))  # Its state is dropped.
        return ddpfn.train_step(mse)(state, mine(rows(5)[:]))[0], first

    state, first = ranks(main, 3)
    torch.manual_seed(0)
    assert_matches(state, plain(model := mlp(), [rows(5)[:]]))
    close(first, model[0].weight[:1].expand(3, -1), 0)


@both
def test_the_function_starts_in_the_callers_random_state_and_keeps_its_own(ranks):
    def main():
        drawn, state, step = [torch.rand(1)], state_of(mlp(nn.Dropout())), fed(shuffle=True)
        for batch in ddpfn.batches(step):
            state, _ = step(state, batch)
            drawn.append(torch.rand(1))
        return drawn

    got = ranks(main, 2)
    expected = [torch.rand(1), mlp() and torch.rand(1), *(torch.rand(1) for _ in range(3))]
    close(got, expected, 0)


@both
def test_a_plain_state_of_tensors_is_made_equal_too(ranks):
    def main():
        params = {"weight": torch.full((2, 4), float(ddpfn.rank()), dtype=F64)}
        return ddpfn.compose(functional_step(summed=True))(params, mine(rows(5)[:]))[0]

    model = nn.Linear(4, 2, bias=False).double()
    nn.init.zeros_(model.weight)
    close(ranks(main, 2)["weight"], plain(model, [rows(5)[:]]).weight.detach())


@both
def test_a_state_that_the_loop_keeps_is_never_overwritten(ranks):
    model, step = mlp(), fed()

    def main():
        states = [state_of(model)]
        for batch in ddpfn.batches(step):
            states.append(step(states[-1], batch)[0])
        return states

    for count, state in enumerate(ranks(main, 2)):
        assert_matches(state, plain(model, batches_of(rows(23), 7)[:count]))


@pytest.mark.parametrize("late", [False, True])
def test_a_tensor_that_the_loop_keeps_is_never_overwritten(late):
    model, step = mlp(), fed()

    def main():
        state, kept = state_of(model), []
        for batch in ddpfn.batches(ddpfn.compose(step)):
            old = state if late else [state.params["0.weight"], state.opt_state["slots"]]
            state, _ = step(state, batch)
            kept.append([old.params["0.weight"], old.opt_state["slots"]] if late else old)
            del old
        return kept

    for count, (weight, slots) in enumerate(simulate(main, 2)[:-1]):
        before, after = (plain(model, batches_of(rows(23), 7)[:n]) for n in (count - 1, count))
        close(weight, after[0].weight.detach())
        if count:
            close(slots["0.weight"]["momentum_buffer"], (before[0].weight - weight).detach() * 10)


def test_the_weights_of_a_state_that_nothing_reads_are_not_copied():
    places = []

    def loss(model, batch):
        places.append(model[0].weight.data_ptr())
        return mse(model, batch)

    simulate(looping(mlp(), fed(loss=loss, steps=15)), 1)
    assert len(set(places[6:])) == 1


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Muon])
def test_a_state_that_the_loop_drops_is_updated_in_place(optimizer):
    def main():
        model = nn.Linear(300, 300, bias=False)
        state, places = state_of(model, optimizer), set()
        step = ddpfn.train_step(lambda model, batch: model(batch).square().mean())
        gc.disable()
        for number in range(8):
            state = state.with_hyperparameters(lr=0.1 / (number + 1))
            state, _ = step(state, torch.randn(3, 300) + ddpfn.rank())
            places.add(state.params["weight"].data_ptr())
        return places

    assert len(launch(main, 2)) == 1


def zero(module, optimizer):
    return DDP(module), ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer))


@pytest.mark.parametrize("wrapper", [DDP, per_block, zero])
def test_wrappers_work_and_the_state_comes_back_whole(wrapper):
    model, step = mlp(), fed(ddpfn.wrap_with(wrapper), ddpfn.with_no_sync(2))
    evaluate = ddpfn.compose(ddpfn.eval_step(mse), ddpfn.with_allreduce_metrics())

    def main():
        state, losses = state_of(model), []
        for batch in ddpfn.batches(step):
            losses.append(evaluate(state, batch)[1]["loss"].compute())
            state, _ = step(state, batch)
        return {"state": state, "losses": losses}

    got, losses = launch(main, 3), []
    plain(model, batches_of(rows(23), 7), losses=losses)
    close(got["losses"], losses)
    after = ddpfn.train_step(mse)(got["state"], rows(5)[:])[0]  # It needs all the momentum.
    assert_matches(after, plain(model, [*batches_of(rows(23), 7), rows(5)[:]]))


@pytest.mark.parametrize("wrapper", [per_block, zero])
def test_a_part_of_a_state_is_not_saved_or_returned_as_the_whole(wrapper, tmp_path):
    main = looping(mlp(), fed(ddpfn.wrap_with(wrapper)))
    with pytest.raises(RuntimeError, match="only this rank's part"):
        launch(lambda: torch.save(main(), tmp_path / "state.pt"), 2)
    with pytest.raises(RuntimeError, match="Return it on every rank"):
        launch(lambda: [main(), main(), None][ddpfn.rank() * 2], 2)


@pytest.mark.parametrize("wrapper", [per_block, zero])
@pytest.mark.parametrize("how", ["in an object", "on rank 0"])
def test_the_last_state_comes_back_whole_however_it_is_returned(wrapper, how):
    main = looping(model := mlp(), fed(ddpfn.wrap_with(wrapper)))
    if how == "in an object":
        state = launch(lambda: Box(main()), 2).value
    else:
        state = launch(lambda: [main(), None][ddpfn.rank()], 2)
    after = ddpfn.train_step(mse)(state, rows(5)[:])[0]
    assert_matches(after, plain(model, [*batches_of(rows(23), 7), rows(5)[:]]))


def test_gathering_a_sharded_state_on_one_rank_is_an_error_and_no_hang():
    main = looping(mlp(), fed(ddpfn.wrap_with(per_block)))
    with pytest.raises(RuntimeError, match=r"rank 0: to_module\(\) of a sharded state"):
        launch(lambda: main().to_module() if ddpfn.rank() == 0 else main(), 2)


@pytest.mark.parametrize("wrapper", [None, per_block, zero])
def test_weights_that_the_loop_changes_in_place_are_used(wrapper):
    model, step = mlp(), fed(*[ddpfn.wrap_with(wrapper)] if wrapper else [])

    def main():
        state = state_of(model)
        for batch in ddpfn.batches(step):
            state, _ = step(state, batch)
            for param in state.params.values():
                param.clamp_(-0.2, 0.2)
        return state

    state, optimizer = launch(main, 2), sgd(model.parameters())
    for batch in batches_of(rows(23), 7):
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        for param in model.parameters():
            param.data.clamp_(-0.2, 0.2)
    assert_matches(state, model)


@both
def test_a_new_state_may_be_changed_after_an_evaluation_in_inference_mode(ranks):
    model, evaluate = mlp(), ddpfn.with_allreduce_metrics()(ddpfn.eval_step(mse))

    def main():
        state, losses = state_of(model), []
        for _ in range(2):
            with torch.inference_mode():
                losses.append(evaluate(state, mine(rows(5)[:]))[1]["loss"].compute())
            state.params["2.weight"].zero_()
        state.extras["first"] = losses[0]
        return ddpfn.train_step(mse)(state, mine(rows(5)[:]))[0], losses

    (state, losses), first = ranks(main, 2), mse(model, rows(5)[:]).item()
    nn.init.zeros_(model[2].weight)
    close([state.extras["first"], *losses], [first, first, mse(model, rows(5)[:]).item()])
    assert_matches(state, plain(model, [rows(5)[:]]))


def test_calls_without_an_update_between_them_draw_other_numbers():
    drawing = ddpfn.eval_step(lambda model, batch: {"drawn": ddpfn.Sum(torch.rand(()))})

    def main():
        state = state_of(mlp())
        return {drawing(state, rows(3)[:])[1]["drawn"].compute() for _ in range(4)}

    assert len(simulate(main, 2)) == 4


@both
def test_saving_and_resuming_on_other_ranks(ranks, tmp_path):
    class Counted(torch.utils.data.Dataset):
        def __len__(self):
            return 23

        def __getitem__(self, index):
            (tmp_path / f"read-{index}").touch()
            return rows(23)[index]

    def main(steps):
        step = fed(data=Counted(), steps=steps)
        path = tmp_path / "state.pt"
        state = torch.load(path, weights_only=False) if steps > 6 else state_of(model)
        for batch in ddpfn.batches(step, start=state.step):
            state, _ = step(state, batch)
        if ddpfn.rank() == 0:
            torch.save(state, path)
            return state

    model = mlp()
    ranks(functools.partial(main, 6), 2)
    for path in tmp_path.glob("read-*"):
        path.unlink()
    state = ranks(functools.partial(main, 8), 3)
    assert_matches(state, plain(model, batches_of(rows(23), 7, epochs=2)))
    assert {int(path.name[5:]) for path in tmp_path.glob("read-*")} == set(range(14, 23))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(7))


@pytest.mark.parametrize("start", [0, 2, 3, 4, 9])
@pytest.mark.parametrize("length", [{"epochs": 2}, {"steps": 5}, {"epochs": 2, "steps": 9}])
@pytest.mark.parametrize("kind", ["rows", "stream", "own"])
def test_batches_are_those_of_a_run(kind, length, start):
    def own(shard):
        return [batch[shard.rank :: shard.world_size] for batch in torch.arange(7).split(3)]

    if kind == "own":
        feed = ddpfn.with_batches(own, **length)
    else:
        feed = ddpfn.with_sharded_sampler(range(7) if kind == "rows" else Stream(), 3, **length)
    step = feed(lambda state, batch: (state, {}))
    expected = ([[0, 1, 2], [3, 4, 5], [6]] * 2)[start : length.get("steps")]

    def main():
        return [sorted(ddpfn.all_gather(b).tolist()) for b in ddpfn.batches(step, start=start)]

    assert main() == simulate(main, 2) == expected


def mixing(batch):
    x, y = default_collate(batch)
    return {"x": x + x.roll(1, 0), "y": y}


def keyed(model, batch):
    return F.mse_loss(model(batch["x"]), batch["y"])


@pytest.mark.parametrize("each", [lambda b: b, lambda b: {k: v.to("cpu") for k, v in b.items()}])
def test_a_collate_fn_that_mixes_rows_is_found(each):
    model, step = mlp(), fed(loss=keyed, collate_fn=mixing)
    reference = plain(model, DataLoader(rows(23), 7, collate_fn=mixing), keyed)
    assert_matches(simulate(looping(model, step, each), 3), reference)


@pytest.mark.parametrize("bare", [False, True])
def test_batches_that_are_read_ahead_are_checked_too(bare):
    def main(**options):
        state, step = state_of(model), fed(loss=keyed, collate_fn=mixing, **options)
        for batch in list(ddpfn.batches(step)):
            state, _ = (ddpfn.train_step(keyed) if bare else step)(state, batch)
        return state

    model = mlp()
    with pytest.raises(ddpfn.SplitError, match="collate_first=True"):
        simulate(main, 3)
    reference = plain(model, DataLoader(rows(23), 7, collate_fn=mixing), keyed)
    assert_matches(simulate(functools.partial(main, replicate=True), 3), reference)


def doubled(batch):
    return {"x": batch["x"] * 2, "y": batch["y"]}


def doubled_in_place(batch):
    batch["x"] *= 2
    return batch


@pytest.mark.parametrize("each", [doubled, doubled_in_place])
@pytest.mark.parametrize("bare", [False, True])
def test_a_batch_that_the_loop_has_changed_is_not_loaded_again(each, bare):
    def main(**options):
        state, step = state_of(model), fed(loss=keyed, collate_fn=mixing, **options)
        for batch in ddpfn.batches(step):
            state, _ = (ddpfn.train_step(keyed) if bare else step)(state, each(batch))
        return state

    model = mlp()
    with pytest.raises(ddpfn.SplitError, match="collate_first=True"):
        simulate(main, 3)
    reference = plain(model, map(doubled, DataLoader(rows(23), 7, collate_fn=mixing)), keyed)
    assert_matches(simulate(functools.partial(main, collate_first=True), 3), reference)


@pytest.mark.parametrize("each", [lambda batch: batch, list])
@pytest.mark.parametrize("read", [iter, list])
def test_rows_are_dealt_by_length(each, read):
    data = [torch.randint(1, 7, (length,)) for length in [2, 30, 3, 4, 25, 2, 5, 3] * 3]
    model, widths = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7)).double(), []

    def padded(batch):
        return pad_sequence(batch, True), pad_sequence(batch, True, -100)

    def loss(model, batch):
        widths.append(batch[0].shape[1])
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    options = {"collate_fn": padded, "lengths": list(map(len, data))}
    step = fed(ddpfn.with_no_sync(2), loss=loss, data=data, size=8, **options)
    state = simulate(looping(model, step, each, read), 2)
    assert min(widths[-4:]) <= 5
    assert_matches(state, plain(model, DataLoader(data, 8, collate_fn=padded), loss))


@both
def test_loaders_that_end_at_different_times_are_an_error(ranks):
    def main():
        state = state_of(mlp())
        for batch in batches_of(rows(23), 7)[: 3 - ddpfn.rank()]:
            state, _ = ddpfn.train_step(mse)(state, mine(batch))

    with pytest.raises(RuntimeError, match="the return of the function, after 2 calls") as caught:
        ranks(main, 2)
    assert "ddpfn.batches" in report(caught.value)


@both
@pytest.mark.parametrize("at", [1, 4])
def test_drift_is_noticed_even_if_the_state_is_not_returned(ranks, at):
    def main():
        state = state_of(mlp())
        step = ddpfn.train_step(mse)
        for batch in batches_of(rows(23), 7):
            state = state.with_hyperparameters(lr=0.1 + ddpfn.rank() * (state.step == at - 1 > 0))
            state, _ = step(state, mine(batch))
            state = state.replace(extras={"rank": ddpfn.rank() * (state.step == at == 1)})

    with pytest.raises(RuntimeError, match=f"Replicas differ after step {at}"):
        ranks(main, 2)


def test_the_audit_stops_a_counter_that_slices_would_move():
    count = [0]

    def loss(model, batch):
        count[0] += 1
        return mse(model, batch) * count[0]

    with pytest.raises(ddpfn.SplitError, match="no part of its state"):
        launch(looping(mlp(), fed(ddpfn.with_no_sync(2), loss=loss)), 2)


@pytest.mark.parametrize(
    "transform",
    [
        lambda folder: ddpfn.with_checkpoints(folder, every=1),
        lambda _: ddpfn.with_logging(print),
        lambda _: ddpfn.with_schedule(),
        lambda _: ddpfn.with_hook(print),
        lambda _: ddpfn.with_virtual_ranks(2),
    ],
)
def test_a_transform_that_needs_the_built_in_loop_says_so(transform, tmp_path):
    with pytest.raises(ValueError, match=r"with_\w+\(.* needs the built-in loop"):
        simulate(looping(mlp(), fed(transform(tmp_path))), 2)


def test_every_rank_having_the_whole_batch_is_warned_of():
    with pytest.warns(UserWarning, match="every rank has the same first batch"):
        simulate(lambda: ddpfn.train_step(mse)(state_of(mlp()), rows(5)[:]), 2)


@pytest.mark.parametrize("slip", ["rate", "late rate", "load", "mode"])
@pytest.mark.parametrize("inside", ["all", "the state", "nothing"])
def test_changing_ones_own_model_or_optimizer_is_an_error(slip, inside):
    def build():
        model = mlp(nn.Dropout()).eval()
        return model, sgd(model.parameters())

    outside = build()
    early = ddpfn.TrainState.create(*outside)

    def main():
        model, optimizer = build() if inside == "all" else outside
        state = early if inside == "nothing" else ddpfn.TrainState.create(model, optimizer)
        step = fed(epochs=3)
        if slip == "load":
            model.load_state_dict(build()[0].state_dict())
        model.train(slip == "mode")
        for batch in ddpfn.batches(step):
            if slip == "rate" or (slip == "late rate" and state.step == 8):
                optimizer.param_groups[0]["lr"] /= 2
            state, _ = step(state, batch)
        return state

    with pytest.raises(RuntimeError, match=r"Your loop changed .* which has no effect"):
        launch(main, 2)


@both
@pytest.mark.filterwarnings("error")
def test_a_scheduler_of_the_loops_own_and_a_model_that_it_loads_are_fine(ranks, tmp_path):
    def main(distributed=True):
        model = copy.deepcopy(start)
        optimizer = sgd([{"params": model[n].parameters()} for n in (0, 2)])
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=5)
        state = ddpfn.TrainState.create(model, optimizer) if distributed else None
        for _ in range(3):
            model.train()
            for batch in batches_of(rows(23), 12):
                if distributed:
                    state, _ = step(state.with_hyperparameters(like=optimizer), mine(batch))
                else:
                    optimizer.zero_grad()
                    mse(model, batch).backward()
                    optimizer.step()
            scheduler.step()
            if distributed:
                model.load_state_dict(state.params)
            mse(model.eval(), batch)
            torch.save(model, tmp_path / f"{ddpfn.rank()}.pt")
        return model

    start, step = mlp(), ddpfn.train_step(mse)
    close(ranks(main, 2).state_dict(), main(distributed=False).state_dict())


class Pretrained(nn.Linear):
    def save_pretrained(self, path):
        path.write_text("saved")


@pytest.mark.parametrize("slip", ["call", "save", "state_dict", "save_pretrained", "optimizer"])
@pytest.mark.parametrize("inside", [True, False])
def test_using_ones_own_model_after_training_has_left_it_behind_is_an_error(slip, inside, tmp_path):
    model, path = Pretrained(4, 2).double(), tmp_path / "saved"
    early = ddpfn.TrainState.create(model, optimizer := sgd(model.parameters()))
    use = {
        "call": lambda: mse(model, rows(3)[:]),
        "save": lambda: torch.save(model, path),
        "state_dict": lambda: torch.save({"model": model.state_dict()}, path),
        "save_pretrained": lambda: model.save_pretrained(path),
        "optimizer": lambda: optimizer.state_dict(),
    }[slip]

    def main():
        state = ddpfn.TrainState.create(model, optimizer) if inside else early
        use()  # Nothing is trained yet.
        state, _ = ddpfn.train_step(mse)(state, mine(rows(5)[:]))
        mse(state.to_module(), rows(3)[:])
        copy.deepcopy(model).save_pretrained(path)
        torch.save(state_of(model), path)
        model.state_dict()
        use()

    with pytest.raises(RuntimeError, match=r"your own \w+, which (is never trained|never steps)"):
        simulate(main, 2)
    use()
    assert "save_pretrained" not in vars(model) and "state_dict" not in vars(optimizer)


@pytest.mark.parametrize("kept", [lambda model: model, lambda model: model.state_dict()])
def test_returning_ones_own_model_in_place_of_the_state_loses_no_work(kept):
    train = looping(model := mlp(), fed())
    with pytest.raises(RuntimeError, match="never trained") as caught:
        launch(lambda: train() and kept(model), 2)
    assert_matches(caught.value.result, plain(model, batches_of(rows(23), 7)))


def test_the_models_of_a_sweep_are_freed():
    def main():
        models = []
        for _ in range(5):
            models.append(weakref.ref(model := mlp()))
            model.load_state_dict(mlp().state_dict())
            ddpfn.train_step(mse)(state_of(model), mine(rows(5)[:]))
            gc.collect()
        return [one() is not None for one in models]

    assert not any(launch(main, 2)[:3])


def test_an_error_lets_another_rank_finish_its_save(tmp_path):
    def main():
        if ddpfn.all_sum(1) and ddpfn.rank():
            (tmp_path / "failing").touch()
            raise KeyError("mine")
        wait_until((tmp_path / "failing").exists)
        time.sleep(0.5)
        (tmp_path / "saved").touch()
        ddpfn.all_sum(1)

    with pytest.raises(KeyError, match="mine"):
        launch(main, 2)
    assert (tmp_path / "saved").exists()


def test_a_buffer_with_a_value_for_each_row_is_not_averaged_over_the_ranks():
    class Carrying(nn.Linear):
        def forward(self, x):
            out = super().forward(x) + self.hidden
            self.hidden = out.detach()
            return out

    def main():
        model = Carrying(4, 2).double()
        model.register_buffer("hidden", torch.zeros(4, 2, dtype=F64))
        return looping(model, fed(data=rows(24), size=8))()

    with pytest.raises(RuntimeError, match=r"size of tensor a \(8\)"):
        simulate(main, 2)


@both
def test_a_captured_teacher_is_moved_once_and_handed_back(ranks):
    model, teacher, step = mlp(), mlp(), fed()
    expected = copy.deepcopy(teacher)

    def follow(teacher, params):
        for name, weight in teacher.named_parameters():
            weight.data.lerp_(params[name].detach(), 0.5)

    def main():
        state = state_of(model)
        for batch in ddpfn.batches(step):
            state, _ = step(state, batch)
            follow(teacher, state.params)

    ranks(main, 3)
    for count in range(1, 5):
        follow(expected, plain(model, batches_of(rows(23), 7)[:count]).state_dict())
    close(teacher.state_dict(), expected.state_dict())


def test_a_ranks_error_arrives_as_its_own_type():
    def main():
        if ddpfn.rank() == 1:
            raise KeyError("mine")
        ddpfn.all_sum(1)

    with pytest.raises(KeyError, match="mine") as caught:
        launch(main, 2)
    assert "Raised on rank 1" in report(caught.value)
    assert_no_process_left()


@pytest.mark.filterwarnings("ignore:The run has waited")
def test_a_stall_names_the_late_rank():
    with pytest.raises(TimeoutError, match=r"(?s)waiting for rank 1.*sleep\(100"):
        launch(lambda: (time.sleep(100 * ddpfn.rank()), ddpfn.all_sum(1)), 2, timeout=2)


def test_bad_functions_and_values_are_explained():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="must take no arguments"):
        launch(lambda rank, world_size: None, 2)
    with pytest.raises(TypeError, match=r"on_ranks: the function cannot be sent.*'lock'"):
        launch(lambda: lock, 2)
    with pytest.raises(RuntimeError, match="on_ranks was called inside a rank"):
        launch(lambda: launch(print, 1), 1)
    with pytest.raises(TypeError, match="cannot be sent to your process") as caught:
        launch(lambda: {"sound": 3, "lock": threading.Lock()}, 2)
    assert caught.value.result["sound"] == 3
