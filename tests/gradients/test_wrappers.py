"""Any wrapper gives the plain result, and is recognised by what it can do."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support import (
    Idle,
    adamw,
    assert_matches,
    batches_of,
    close,
    cpu_mesh,
    mlp,
    mse,
    per_block,
    plain,
    rows,
    run,
    state_of,
    training,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn

#: The reductions of this rank, which is a fresh process in each run.
REDUCTIONS = []


def counting(step):
    def wrapped(state, batch):
        REDUCTIONS.clear()
        state, metrics = step(state, batch)
        return state, {**metrics, "reductions": ddpfn.Max(len(REDUCTIONS))}

    return wrapped


def trained(*transforms, world=2, micro=4, atol=1e-9, model=None, **options):
    """Check a run with ragged batches, the last of which leaves a rank empty."""
    model, data = model or mlp(), rows(23)
    result = run(
        training(model, data, 11, ddpfn.with_no_sync(micro), *transforms, **options), world
    )
    assert_matches(result.state, plain(model, batches_of(data, 11), **options), atol)
    return result


def reductions(wrapper, **options):
    return [
        row["reductions"] for row in trained(ddpfn.wrap_with(wrapper), counting, **options).history
    ]


def counted_hook(state, bucket):
    REDUCTIONS.append(bucket.index())
    return default_hooks.allreduce_hook(None, bucket)


def hooked(hook, kind=DDP, **options):
    def factory(module):
        wrapper = kind(module, **options)
        wrapper.register_comm_hook(None, hook)
        return wrapper

    return factory


class Subclass(DDP):
    def forward(self, *inputs):
        return super().forward(*inputs) * 1


@pytest.mark.parametrize("kind", [DDP, Subclass])
@pytest.mark.parametrize("option", ["", "find_unused_parameters", "gradient_as_bucket_view"])
def test_ddp_reduces_once_an_update(kind, option):
    assert reductions(hooked(counted_hook, kind, **({option: True} if option else {}))) == [1] * 3


@pytest.mark.parametrize("micro", [1, 4])
def test_static_graph(micro):
    factory = hooked(counted_hook, static_graph=True, gradient_as_bucket_view=True)
    assert reductions(factory, micro=micro)[1:] == [1, 1]


def test_fp16_compression():
    trained(ddpfn.wrap_with(hooked(default_hooks.fp16_compress_hook)), atol=1e-3)


def average(module):
    REDUCTIONS.append(1)
    for param in module.parameters():
        dist.all_reduce(param.grad)
        param.grad /= dist.get_world_size()


def no_op(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def test_a_no_op_hook_with_a_reduction_in_the_wrapper():
    class Own(DDP):
        def finish_grad_sync(self):
            average(self)

    assert reductions(hooked(no_op, Own)) == [1] * 3


def test_a_no_op_hook_with_a_reduction_in_the_step():
    def step(state, batch):
        state, grads, metrics = ddpfn.grad(mse)(state, batch)
        mean = {name: grad / ddpfn.world_size() for name, grad in ddpfn.all_sum(grads).items()}
        return state.apply_gradients(mean), metrics

    parts = ddpfn.with_state(state_of(mlp())), ddpfn.with_sharded_sampler(rows(9), 5)
    with pytest.raises(RuntimeError, match="finish_grad_sync"):
        run(ddpfn.compose(step, ddpfn.wrap_with(hooked(no_op)), *parts), 2)


class Delayed(Idle):
    """Reduces at the end of every backward, as Apex's delay_allreduce does."""

    active = True

    def forward(self, *inputs):
        output = self.module(*inputs)
        if self.active:
            engine = torch.autograd.Variable._execution_engine
            output.register_hook(lambda _: engine.queue_callback(lambda: average(self)))
        return output


class Deferring(Delayed):
    @contextlib.contextmanager
    def no_sync(self):
        self.active = False
        yield
        self.active = True


def test_a_plain_module_with_no_sync_reduces_once_an_update():
    assert reductions(Deferring) == [1] * 3


def test_one_that_cannot_defer_is_right_and_warns_once():
    with pytest.warns(UserWarning, match="has no no_sync") as caught:
        assert reductions(Delayed) == [4, 4, 1]
    assert len(caught) == 1


def test_one_that_sums_is_noticed():
    class Summing(Idle):
        def finish_grad_sync(self):
            for param in self.parameters():
                dist.all_reduce(param.grad)

    trained(ddpfn.wrap_with(Summing), world=3, micro=1)


def test_one_that_reduces_nothing_is_an_error():
    with pytest.raises(RuntimeError, match="Idle did not reduce"):
        trained(ddpfn.wrap_with(Idle), micro=1)


def test_one_that_scatters_a_list_over_its_own_replicas():
    class Scattering(DDP):
        def _run_ddp_forward(self, samples):
            parts = [part for part in (samples[:2], samples[2:]) if part]
            return torch.cat([self.module(torch.utils.data.default_collate(p)) for p in parts])

    model, data = mlp(), rows(23)
    step = training(model, data, 11, ddpfn.wrap_with(Scattering), collate_fn=list)
    with pytest.warns(ddpfn.SplitWarning, match="audit failed"):  # It runs without the wrapper.
        assert_matches(run(step, 2).state, plain(model, batches_of(data, 11)))


def test_one_that_scatters_over_the_ranks_needs_a_replicated_batch():
    class Scattering(DDP):
        def forward(self, batch):
            return super().forward([part.tensor_split(2)[dist.get_rank()] for part in batch])

    model, data, wrap = mlp(), rows(12), ddpfn.wrap_with(Scattering)
    result = run(training(model, data, 7, wrap, replicate=True), 2)
    losses = []
    assert_matches(result.state, plain(model, batches_of(data, 7), losses=losses))
    assert [row["loss"] for row in result.history] == pytest.approx(losses)
    with pytest.raises(RuntimeError, match="replicate=True"):
        run(training(model, data, 7, wrap), 2)


def whole(module):
    return fully_shard(module, mesh=cpu_mesh())


def measuring(step):
    def wrapped(state, batch):
        state, metrics = step(state, batch)
        moments = [slots["exp_avg"] for slots in state.opt_state["slots"].values()]
        held = [tensor.to_local().numel() for tensor in (*state.params.values(), *moments)]
        return state, {**metrics, "held": ddpfn.Max(sum(held))}

    return wrapped


@pytest.mark.parametrize("shard", [whole, per_block, fully_shard])
@pytest.mark.parametrize("extra", [[], [measuring]], ids=["in place", "measured"])
def test_fsdp_stays_sharded_clips_globally_and_returns_a_whole_state(shard, extra):
    if shard is fully_shard and torch.cuda.is_available():
        shard = whole  # Its default mesh is on the GPU.
    result = trained(ddpfn.wrap_with(shard), *extra, optimizer=adamw, clip=0.05)
    size = sum(p.numel() for p in mlp().parameters())
    assert [row.get("held", size) for row in result.history] == [size] * 3  # Half of twice as many.
    assert type(result.state.opt_state["slots"]["0.weight"]["exp_avg"]) is torch.Tensor


def test_fsdp_with_sgd_on_three_ranks_and_validation():
    held_out = rows(7)
    evaluate = ddpfn.with_sharded_sampler(held_out, 5)(ddpfn.eval_step(mse))
    watching = ddpfn.with_validation(evaluate, every=1), ddpfn.with_best_state()
    result = trained(ddpfn.wrap_with(per_block), *watching, world=3)
    close(result.metrics["val_loss"], mse(result.state.to_module(), held_out[:]).item())
    best = min(row["val_loss"] for row in result.history)
    close(best, mse(result.best_state.to_module(), held_out[:]).item())


def zero(module, optimizer):
    return DDP(module), ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer), lr=1)


def fairscale(module, optimizer):
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    class Counted(ShardedDataParallel):
        def forward(self, *inputs):
            REDUCTIONS.extend([1] * (not self._should_accumulate_grads))
            return super().forward(*inputs)

    sharded = OSS(optimizer.param_groups, type(optimizer), lr=1)
    return Counted(module, sharded), sharded


@pytest.mark.parametrize("factory", [zero, fairscale])
@pytest.mark.parametrize("clip", [None, 0.05])
def test_sharded_optimizers(factory, clip):
    result = trained(ddpfn.wrap_with(factory), clip=clip, world=3)
    assert result.state.opt_state["slots"].keys() == result.state.params.keys()


def test_fairscale_defers_and_each_rank_holds_a_part_of_the_optimizer():
    def partition(step):
        def wrapped(state, batch):
            state, metrics = step(state, batch)
            return state, {**metrics, "slots": ddpfn.Sum(len(state.opt_state["slots"]))}

        return wrapped

    history = trained(ddpfn.wrap_with(fairscale), counting, partition).history
    assert [(row["reductions"], row["slots"]) for row in history] == [(1, 4)] * 3


def two_by_two():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def tensor_parallel(model, mesh):
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


def with_rows_counted(step):
    def wrapped(state, batch):
        assert ddpfn.world_size() == 2 and ddpfn.rank() == dist.get_rank() // 2
        state, metrics = step(state, batch)
        return state, {**metrics, "rows": ddpfn.Sum(len(batch[0]))}

    return wrapped


@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(fully_shard)]], ids=["bare", "fsdp"])
def test_two_by_two_with_a_tensor_parallel_layer(wrap):
    mesh = ddpfn.with_mesh(two_by_two, "data", shard=tensor_parallel)
    assert trained(mesh, with_rows_counted, *wrap, world=4, clip=0.3).metrics["rows"] == 23


def test_a_wrapper_is_given_the_data_group():
    def group():
        return dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]

    def factory(module, process_group):
        assert process_group.size() == 2
        return DDP(module, process_group=process_group)

    result = trained(ddpfn.with_mesh(group), with_rows_counted, ddpfn.wrap_with(factory), world=4)
    assert result.metrics["rows"] == 23


def summed(grad):
    dist.all_reduce(grad := grad.clone())
    return grad


@pytest.mark.parametrize("divisor", [1, 2], ids=["sum", "mean"])
def test_one_that_reduces_in_tensor_hooks(divisor):
    def factory(module):
        for param in module.parameters():
            param.register_hook(lambda grad: summed(grad) / divisor)
        return module

    trained(ddpfn.wrap_with(factory), micro=1)


def test_one_that_sums_is_noticed_in_a_large_table():
    class Summing(Idle):
        def finish_grad_sync(self):
            dist.all_reduce(self.module.weight.grad)

    model = nn.Embedding(20000, 2).double()
    data = torch.utils.data.TensorDataset(torch.randint(20000, (7,)), rows(7).tensors[1])
    state = run(training(model, data, 4, ddpfn.wrap_with(Summing)), 2).state
    assert_matches(state, plain(model, batches_of(data, 4)))


WAYS = {
    "bare": ([], 3),
    "ddp": ([ddpfn.wrap_with(DDP)], 2),
    "fsdp": ([ddpfn.wrap_with(per_block)], 2),
    "zero": ([ddpfn.wrap_with(zero)], 3),
    "fairscale": ([ddpfn.wrap_with(fairscale)], 2),
    "mesh": ([ddpfn.with_mesh(two_by_two, "data", shard=tensor_parallel)], 4),
}


def test_each_wrapper_resumes_what_another_saved(tmp_path):
    model, data = mlp(), rows(23)
    for count, (transforms, world) in enumerate([*WAYS.values(), *reversed(WAYS.values())], 1):
        saves = ddpfn.with_checkpoints(tmp_path, every=1)
        result = run(
            training(model, data, 5, saves, *transforms, steps=count, optimizer=adamw), world
        )
        expected = plain(model, batches_of(data, 5, 3)[:count], optimizer=adamw)
        assert_matches(result.state, expected)
        close(ddpfn.load_weights(tmp_path, mlp()).state_dict(), expected.state_dict())


def test_each_rank_writes_only_a_part_of_a_sharded_state(tmp_path):
    model = nn.Sequential(
        nn.Linear(4, 64), *(nn.Linear(64, 64) for _ in range(6)), nn.Linear(64, 2)
    )
    wrap = ddpfn.wrap_with(per_block)
    run(training(model.double(), rows(4), 4, ddpfn.with_checkpoints(tmp_path, every=1), wrap), 3)
    sizes = [path.stat().st_size for path in tmp_path.glob("step-*/*.safetensors")]
    assert len(sizes) == 3 and max(sizes) < 0.45 * sum(sizes)
