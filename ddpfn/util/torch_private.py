"""Every use of torch's private API, so that a new torch release has one file to break."""

import contextlib
import dataclasses
import datetime
import functools
import importlib
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch import pyfunctorch
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
#: The graph node that adds to a leaf's gradient.
LeafNode = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
#: The attributes that torch gives every module: its mode, and its tables of tensors and hooks.
MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
#: How the names begin of what torch keeps on an optimizer for itself, and is no part of its state.
OPTIMIZER_BOOKKEEPING = ("_optimizer_", "_zero_grad", "_warned", "_opt_called", "_step_supports")


#: The attribute that makes a tensor of another class count as a Parameter.
PARAMETER_MARK = "_is_param"
#: The operator behind `Tensor.to` and autocast.
CAST = torch.ops.aten._to_copy.default


def is_composite(tensor: Any) -> bool:
    """Whether it is what torch calls a wrapper subclass, other than a sharded or nested tensor."""
    kind = type(tensor)
    if kind is Tensor or kind is nn.Parameter or not isinstance(tensor, Tensor):
        return False
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__ or hasattr(kind, "full_tensor"):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return not tensor.is_nested and Tensor.data_ptr(tensor) == 0


def composite(kind: Any, like: Tensor, device: torch.device) -> Tensor:
    """One without attributes, made as unpickling does: no code of its class runs."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=device
    )


def shard_of(tensor: Tensor) -> Tensor:
    """A DTensor's own part, or any other tensor. `to_local` needs operators that it may lack."""
    return getattr(tensor, "_local_tensor", tensor)


def with_shard(like: Any, shard: Tensor) -> Tensor:
    """A DTensor laid out as `like` is. `from_local` would move the shard, and take a view of it."""
    spec = dataclasses.replace(
        like._spec, tensor_meta=like._spec.tensor_meta._replace(dtype=shard.dtype)
    )
    return type(like)(shard, spec, requires_grad=False)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def link_tables(source: nn.Module, target: nn.Module) -> None:
    """Make `target` hold the very parameters, buffers and children of `source`."""
    for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(target)[name] = vars(source)[name]


def version(tensor: Tensor) -> int:
    """A counter that goes up with each in-place operation."""
    return tensor._version


#: A tensor's `requires_grad` and `version`, without the cost of a call in Python.
flag_and_version = operator.attrgetter("requires_grad", "_version")


def has_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def hook_first(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    """Register a gradient hook that runs before those that the tensor has already."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    module = sys.modules["torch.optim.optimizer"]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


def global_hook_places() -> list[tuple[str, str]]:
    """Where torch keeps the hooks that apply to every module, and to every optimizer."""
    modules = ("torch.nn.modules.module", "torch.optim.optimizer")
    return [(m, name) for m in modules for name in vars(sys.modules[m]) if name[:8] == "_global_"]


def loader_workers(batches: Any) -> list[Any]:
    """The processes behind a DataLoader's iterator. Any other iterator has none."""
    of_loader = isinstance(batches, torch.utils.data.dataloader._MultiProcessingDataLoaderIter)
    return list(batches._workers) if of_loader else []


def mark_scheduled(optimizer: torch.optim.Optimizer) -> None:
    """Stop a copied scheduler from warning that its optimizer has not stepped yet."""
    step: Any = functools.partial(type(optimizer).step, optimizer)
    step._wrapped_by_lr_sched = True
    vars(optimizer).update(step=step, _opt_called=True)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Stop a scheduler from warning that its optimizer has not stepped, where a state has."""
    vars(optimizer)["_opt_called"] = True


def is_schedulers_step(step: Any, kind: Any) -> bool:
    """Whether it is what a scheduler sets on an optimizer, round the `step` of its class."""
    inner = getattr(step, "__wrapped__", None)
    return hasattr(step, "_wrapped_by_lr_sched") and inner is kind.step


def is_reentrant(node: Any) -> bool:
    """Whether a graph node runs a backward of its own, which hides parameters from a walk."""
    return type(node).__name__ == "CheckpointFunctionBackward"


def has_module_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


#: The names of the attributes that torch.compile sets on a model's tensors begin with this.
COMPILERS_MARK = "_dynamo"
#: The attribute through which `intercept_calls` works. A copy of a module leaves it out.
INTERCEPTOR = "_compiled_call_impl"


def intercept_calls(module: nn.Module, around: Callable[..., Any]) -> None:
    """Make `module(*args)` run `around(call, *args)`, by the way that `module.compile()` uses."""
    vars(module)[INTERCEPTOR] = functools.partial(around, module._call_impl)


def outside_mode(
    kinds: tuple[type, ...], call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run `call` without the innermost `TorchFunctionMode`, if that is of one of these kinds."""
    depth = 0 if torch.compiler.is_compiling() else torch._C._len_torch_function_stack()
    if not depth or not isinstance(torch._C._get_function_stack_at(depth - 1), kinds):
        return call(*args, **kwargs)
    mode = torch._C._pop_torch_function_stack()
    try:
        return call(*args, **kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Leave this thread's `torch.func` transforms, and its dispatch and function modes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(pyfunctorch.temporarily_clear_interpreter_stack())
        stack.enter_context(_python_dispatch._disable_current_modes())
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is inside a `torch.func` transform, such as `vmap`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def mean_of(node: Any) -> tuple[tuple[int, ...], Tensor | None] | None:
    """If a graph node is that of a mean: the shape that it is over, and any exact count."""
    kind = type(node).__name__
    if kind == "MeanBackward0":
        return tuple(node._saved_self_sym_sizes), None
    known = kind in ("NllLossBackward0", "NllLoss2DBackward0", "MseLossBackward0")
    # Under activation checkpointing, reading what a node has saved runs the forward again.
    if not known or node._saved_reduction != 1 or node._raw_saved_target.unpack_hook is not None:
        return None
    if kind == "MseLossBackward0":
        return tuple(node._saved_target.shape), None
    count = node._saved_total_weight
    exact = node._saved_weight is None and count.itemsize >= 4
    return (tuple(node._saved_target.shape), count) if exact else None


def backward(tensors: list[Tensor], seeds: list[Tensor], inputs: list[Any]) -> None:
    """`torch.autograd.backward` on this thread. Its checks would add a fifth to a small model's."""
    engine, starts = torch.autograd.Variable._execution_engine, (tuple(tensors), tuple(seeds))
    engine.run_backward(*starts, False, False, tuple(inputs), True, True)


def set_autograd(recording: bool, threads: bool) -> tuple[bool, bool]:
    """Whether it records, and whether backward may use other threads. Returns how they were."""
    before = torch.is_grad_enabled(), torch._C._is_multithreading_enabled()
    if recording != before[0]:
        torch._C._set_grad_enabled(recording)
    if threads != before[1]:
        torch._C._set_multithreading_enabled(threads)
    return before


@functools.cache
def is_python_function(kind: type) -> bool:
    """Whether this type of graph node is that of a `torch.autograd.Function`."""
    return issubclass(kind, torch.autograd.function.BackwardCFunction)


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of an operator, all by name."""
    return {one.name: arg for one, arg in zip(op._schema.arguments, args, strict=False)} | kwargs


def with_zeros(op: Any, args: tuple[Any, ...], names: tuple[str, ...]) -> tuple[Any, ...]:
    """The arguments of a call of an operator, with 0.0 for those that have these names."""
    known = getattr(getattr(op, "_schema", None), "arguments", ())
    places = {at for at, one in enumerate(known) if one.name in names}
    return tuple(0.0 if at in places else arg for at, arg in enumerate(args))


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those whose values a call of an operator may change."""
    if not hasattr(op, "_schema") or not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    given = named_arguments(op, args, kwargs)
    written = (one for one in op._schema.arguments if one.alias_info and one.alias_info.is_write)
    return [given.get(one.name) for one in written]


def call_by_name(op: Any, given: dict[str, Any]) -> Any:
    positional = [one.name for one in op._schema.arguments if not one.kwarg_only]
    args = [given[name] for name in itertools.takewhile(given.__contains__, positional)]
    return op(*args, **{k: v for k, v in given.items() if k not in positional[: len(args)]})


def preload() -> None:
    """Import what every optimizer imports on first use, which takes as long as torch itself."""
    importlib.import_module("torch._dynamo")


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


@contextlib.contextmanager
def gloo_timeouts(limit: datetime.timedelta) -> Iterator[None]:
    """Put `limit` in place of torch's default, in the gloo groups that exist and in new ones."""
    c10d, cpu = dist.distributed_c10d, torch.device("cpu")
    default = c10d.default_pg_timeout
    found = (group._get_backend(cpu) for group in c10d._world.pg_map if cpu in group._device_types)
    gloo = (backend for backend in found if isinstance(backend, dist.ProcessGroupGloo))
    changed = [backend for backend in gloo if backend.options._timeout == default]

    def use(timeout: datetime.timedelta) -> None:
        c10d.default_pg_timeout = timeout
        for backend in changed:
            backend._set_default_timeout(timeout)

    use(limit)
    try:
        yield
    finally:
        use(default)


def unflatten(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Contiguous views of `flat`. It loops in C++, at half the cost."""
    return torch._C._nn.unflatten_dense_tensors(flat, like)


def copy_(targets: list[Tensor], sources: list[Any]) -> None:
    torch._foreach_copy_(targets, sources)


def scale_(tensors: list[Tensor], factor: float | Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def abort_process_groups() -> None:
    """End every group without waiting for the collectives that are still on a device."""
    dist.distributed_c10d._abort_process_group()


def is_sole_holder(tensor: Tensor) -> bool:
    """Whether no other tensor or array can reach the memory of this one."""
    if is_composite(tensor := shard_of(tensor)):
        return False
    storage = tensor.untyped_storage()
    # Memory that torch cannot resize is a file's, or has been shared with another library.
    lent = not storage.resizable() or (tensor.is_cpu and storage.is_shared())
    # The Python object for the storage holds it too.
    return not lent and torch._C._storage_Use_Count(storage._cdata) == 2


def fsdp_casts(unit: Any) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The dtypes to which a module under `fully_shard` casts its inputs and outputs, if it does."""
    policy = unit._get_fsdp_state()._mp_policy
    return policy.param_dtype if policy.cast_forward_inputs else None, policy.output_dtype


def creation_order(node: Any) -> int:
    """Backward runs the nodes of a graph from the highest of these numbers to the lowest."""
    return node._sequence_nr()


@contextlib.contextmanager
def compiling_by_bucket(size: int) -> Iterator[None]:
    """Make torch.compile cut its graph after every `size` bytes of parameters, as for DDP."""
    ddp: Any = nn.parallel.DistributedDataParallel
    before = ddp._active_ddp_module
    ddp._active_ddp_module = before or types.SimpleNamespace(bucket_bytes_cap=size)
    try:
        yield
    finally:
        ddp._active_ddp_module = before


@contextlib.contextmanager
def keeping_mode_flags() -> Iterator[None]:
    """Restore torch's process-wide record of whether a dispatch mode is active.

    Threads that leave their modes out of order leave it set, which turns torch.compile off.
    """
    module = vars(_python_dispatch)
    saved = {name: value for name, value in module.items() if name.startswith("_is_in_")}
    try:
        yield
    finally:
        module.update(saved)
        compiler_skips = _python_dispatch.is_in_any_mode_without_ignore_compile_internals()
        module["set_is_in_mode_without_ignore_compile_internals"](compiler_skips)


def prepare_to_compile_in_threads() -> None:
    """Call it before starting threads that will end, from one that outlasts them.

    With a CUDA build and no GPU, torch.compile makes a stand-in for the device. Before 2.13 that
    may be freed with the thread that made it, and the process crashes when it next compiles.
    """
    if torch.__version__ < "2.13" and torch.version.cuda and not torch.cuda.device_count():
        # Autograd counts devices once. Threads for the stand-in would forbid backward after a fork.
        with torch.inference_mode(False):
            torch.ones((), device="cpu", requires_grad=True).backward()
        torch._C._ensureCUDADeviceGuardSet()


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def has_cuda_graphs(device: torch.device) -> bool:
    """Whether torch.compile has made any. Their next run overwrites what they have returned."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    return trees.get_manager(device.index, create_if_none_exists=False) is not None


def lazy_copy(tensor: Tensor) -> Tensor | None:
    """A copy that takes memory only once it or the original is written to, if torch has one.

    Only on the CPU. CUDA's foreach and fused kernels write to both sides of such a copy.
    """
    if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_cpu:
        storage = tensor.untyped_storage()
        # A write copies the whole storage, and memory that another library has cannot be watched.
        if storage.nbytes() // 2 < tensor.nbytes and storage.resizable():
            with contextlib.suppress(RuntimeError):  # It is pinned, or another process has it.
                return torch._lazy_clone(tensor.detach())
    return None


def snapshot(tensor: Tensor) -> Tensor:
    """A copy, which is lazy if the tensor is large and on the CPU."""
    lazy = lazy_copy(tensor) if tensor.numel() * tensor.itemsize >= 1 << 16 else None
    return tensor.detach().clone() if lazy is None else lazy


def is_snapshot(tensor: Tensor) -> bool:
    """Whether it is either side of a `snapshot`, and has not been written since."""
    is_lazy = torch._C._is_cow_tensor  # type: ignore[attr-defined]
    return not is_composite(tensor) and is_lazy(tensor)


def memory_of(tensor: Tensor) -> int:
    """The address of its storage. `data_ptr` counts as a write, and so would copy a snapshot."""
    if is_composite(tensor):
        return id(tensor)
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def address(tensor: Tensor) -> int:
    """That of its first value, for reading."""
    return memory_of(tensor) + int(tensor.storage_offset()) * tensor.itemsize
