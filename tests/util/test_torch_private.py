"""The parts of torch's private API that ddpfn uses."""

import copy
import functools
import warnings

import pytest
import torch
from support import (
    adamw,
    mlp,
    python,
    rows,
    script,
    training,
)
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import ddpfn
from ddpfn.util import torch_private


def test_the_private_api_that_we_use_is_still_there():
    model, shell = mlp(nn.BatchNorm1d(6)), nn.Module()
    weight = model[0].weight
    assert isinstance(model[1], torch_private.BatchNorm)
    assert torch_private.parameter_table(model[0])["weight"] is weight
    assert torch_private.buffer_table(model[1])["running_mean"] is model[1].running_mean
    torch_private.link_tables(model, shell)
    assert shell.state_dict().keys() == model.state_dict().keys()
    assert not torch_private.has_hooks(weight)
    weight.register_hook(print)
    assert torch_private.has_hooks(weight)
    order, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: order.append("theirs"))
    torch_private.hook_first(leaf, lambda _: order.append("ours"))
    leaf.backward()
    assert order == ["ours", "theirs"]
    ones = torch.ones(2)
    assert torch_private.unflatten(torch.arange(3), [torch.ones(2, 1), torch.ones(())])[1] == 2
    torch_private.scale_([ones], 3)
    assert ones.tolist() == [3, 3] and torch_private.version(ones.add_(1)) > 0
    redone = torch.utils.checkpoint.checkpoint(torch.sin, weight, use_reentrant=True)
    assert torch_private.is_reentrant(redone.grad_fn) and not torch_private.is_reentrant(
        weight.sin().grad_fn
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := adamw([weight]), 1)
    torch_private.mark_scheduled(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()
        scheduler = torch.optim.lr_scheduler.StepLR(stepped := adamw([weight]), 1)
        torch_private.mark_stepped(stepped)
        scheduler.step()
    assert torch_private.CAST(ones, dtype=torch.int8).dtype == torch.int8
    assert not torch_private.has_step_hooks(optimizer)
    with register_optimizer_step_post_hook(print):
        assert torch_private.has_step_hooks(optimizer)
    assert not any(key.startswith("_") for key in ddpfn.state.optim._data(optimizer))
    torch_private.preload()
    with pytest.raises(ValueError, match="not been initialized"):
        torch_private.default_store()


def test_the_private_api_that_counts_and_audits_use():
    x, y = torch.randn(4, 3, requires_grad=True), torch.tensor([0, -100, 2, 1])
    loss = nn.functional.cross_entropy(x, y)
    assert torch_private.mean_of(loss.grad_fn) == ((4,), 3)
    for mean in (x.mean(), nn.functional.mse_loss(x, x * 2)):
        assert torch_private.mean_of(mean.grad_fn) == ((4, 3), None)
    assert torch_private.mean_of(nn.functional.mse_loss(x, x, reduction="sum").grad_fn) is None
    torch_private.backward([x.sum()], [torch.tensor(2.0)], [])
    assert x.grad.eq(2).all() and not torch_private.is_python_function(type(loss.grad_fn))
    given = torch_private.named_arguments(op := torch.ops.aten.add.Tensor, (y, y), {"alpha": 2})
    assert torch.equal(torch_private.call_by_name(op, given), 3 * y)

    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    layer = nn.Tanh()
    torch_private.intercept_calls(layer, functools.partial(torch_private.outside_mode, (Counting,)))
    with Counting() as mode:
        layer(x).sin()
    assert mode.calls == 1 and not torch_private.has_module_hooks(layer)
    assert torch_private.INTERCEPTOR not in vars(copy.deepcopy(layer))
    assert (
        "torch.nn.modules.module",
        "_global_forward_hooks",
    ) in torch_private.global_hook_places()
    assert torch_private.loader_workers(iter([])) == []


def test_the_private_api_for_memory_and_for_overlap():
    tensor = torch.ones(3)
    assert torch_private.is_sole_holder(tensor)
    view = tensor[1:]
    assert not torch_private.is_sole_holder(tensor)
    torch_private.copy_([view], [torch.zeros(2)])
    assert tensor.tolist() == [1, 0, 0]
    first = torch.ones(1, requires_grad=True).sin()
    assert torch_private.creation_order(first.grad_fn) < torch_private.creation_order(
        first.cos().grad_fn
    )
    assert callable(torch.distributed.distributed_c10d._abort_process_group)


def test_the_private_api_that_a_pass_and_a_late_update_use():
    leaf = torch.ones(3, requires_grad=True)
    assert type(leaf.sum().grad_fn.next_functions[0][0]) is torch_private.LeafNode
    assert torch_private.flag_and_version(leaf) == (True, 0)
    before = torch_private.set_autograd(recording=False, threads=False)
    assert not leaf.sin().requires_grad
    assert torch_private.set_autograd(*before) == (False, False) and leaf.sin().requires_grad
    with torch.device("meta"), torch_private.outside_transforms():
        assert torch.ones(1).is_cpu
    shared = torch.ones(3).share_memory_()
    assert torch_private.lazy_copy(shared) is None and not torch_private.is_sole_holder(shared)


def test_a_compiled_graph_is_cut_into_buckets():
    graphs = []
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    with torch_private.compiling_by_bucket(1 << 20):
        compiled(torch.ones(1, 600))
    assert len(graphs) == 3


def test_a_snapshot_takes_memory_only_when_it_is_written_to():
    for write in (torch.Tensor.zero_, lambda t: t.data.zero_(), lambda t: t.numpy().fill(0)):
        kept = torch_private.snapshot(tensor := torch.ones(1 << 15))
        assert torch_private.address(kept[2:]) == torch_private.memory_of(tensor) + 8
        assert torch_private.is_snapshot(kept) and torch_private.is_snapshot(tensor)
        write(tensor)
        assert kept.eq(1).all() and not tensor.any()
        assert torch_private.address(tensor) == tensor.data_ptr() != torch_private.address(kept)
    array = (tensor := torch.ones(1 << 15)).numpy()
    kept = torch_private.snapshot(tensor)
    array.fill(0)
    assert kept.eq(1).all()


def test_written_arguments_are_those_whose_values_change():
    aten, written = torch.ops.aten, torch_private.written_arguments
    assert written(aten.add_.Tensor, ("x", "y"), {}) == ["x"]
    assert written(aten.add.out, ("x", "y"), {"out": "z"}) == ["z"]
    assert written(aten.add.Tensor, ("x", "y"), {}) == written(aten.t_.default, ("x",), {}) == []


def test_ranks_that_take_turns_inside_a_dispatch_mode_leave_the_compiler_on():
    ddpfn.testing.assert_equivalent(training(mlp(), rows(5), 5))
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert (
        torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.ones(1))
        == 2
    )


def test_a_process_can_compile_and_fork_after_a_rank_that_compiled_has_ended(tmp_path):
    program = """
        import os, torch, ddpfn
        from support import assert_matches, batches_of, mlp, plain, rows, training

        model, data = mlp(), rows(6)
        for _ in range(2):
            torch.compiler.reset()
            step = training(model, data, 3, ddpfn.with_compile(backend="eager"))
            state = ddpfn.testing.simulate(step, 2).state
            assert_matches(state, plain(model, batches_of(data, 3)))
        if hasattr(os, "fork"):
            if not os.fork():
                torch.ones((), requires_grad=True).backward()
                os._exit(0)
            assert os.wait()[1] == 0
    """
    python(script(tmp_path, program), MALLOC_PERTURB_="165")  # Freed memory is overwritten.


def test_the_private_api_for_composite_tensors():
    class Composite(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    made = torch_private.composite(Composite, torch.ones(2, 3).T, torch.device("cpu"))
    assert (type(made), made.shape, made.stride()) == (Composite, (3, 2), (1, 3))
    assert torch_private.is_composite(made) and torch_private.shard_of(made) is made
    assert not torch_private.is_composite(
        torch.ones(1).as_subclass(type("Tag", (torch.Tensor,), {}))
    )
    setattr(made, torch_private.PARAMETER_MARK, True)
    assert isinstance(made, nn.Parameter)


def test_the_private_api_for_profiling_dropout_rates_and_cuda_graphs():
    from torch._inductor import cudagraph_trees

    assert not torch_private.is_profiling()
    with torch.profiler.profile():
        assert torch_private.is_profiling()
    backward = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
    given = tuple(one.name for one in backward._schema.arguments if not one.kwarg_only)
    assert set(given) ^ set(torch_private.with_zeros(backward, given, ("dropout_p",))) == {
        "dropout_p",
        0,
    }
    assert not torch_private.has_cuda_graphs(torch.device("cuda", 0))
    cudagraph_trees.get_container(0).tree_manager = object()
    try:
        assert torch_private.has_cuda_graphs(torch.device("cuda", 0))
    finally:
        cudagraph_trees.get_container(0).tree_manager = None
