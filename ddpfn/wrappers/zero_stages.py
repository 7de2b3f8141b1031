"""Make a DeepSpeed engine with ZeRO stage 1 or 2 behave as an ordinary wrapper does.

ZeRO lays each group of parameters end to end, and gives each rank one stretch of that to update.
A state has slots by parameter, so a rank's slots are the pieces of its stretch. This is the only
module that relies on DeepSpeed's own attributes.
"""

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddpfn.core import context
from ddpfn.state import optim
from ddpfn.state.replica import Replica

_WHERE = "wrap_with: DeepSpeed's ZeRO"


def stage_of(made: Any) -> int | None:
    """None unless a wrapper function has returned DeepSpeed's engine."""
    engine = made[0] if isinstance(made, tuple) else made
    return engine.zero_optimization_stage() if "zero_optimization_stage" in dir(engine) else None


def checked(made: Any, run: context.Run) -> Any:
    """What a wrapper function has returned, unless it is an engine that cannot be served."""
    if (stage := stage_of(made)) is None:
        return made
    if stage == 3:
        raise ValueError(
            f"{_WHERE} stage 3 empties the parameters between forwards, so a state could not hold "
            "them. Use stage 2, or fully_shard, which shards the same things."
        )
    engine = made[0] if isinstance(made, tuple) else made
    if engine.gradient_clipping() and "gradient_clipping" not in engine.config:
        run.warn_once(
            f"wrap_with: DeepSpeed clips gradients to {engine.gradient_clipping()} unless its "
            'config says otherwise. Set "gradient_clipping" there; 0 turns it off.'
        )
    return made


class _Piece(NamedTuple):
    """The `part` of a flattened parameter that lies at `place` in this rank's stretch."""

    param: nn.Parameter
    part: slice
    place: slice

    @classmethod
    def of(cls, param: Any) -> "_Piece":
        ends = param._hp_mapping.lp_fragment_address, param._hp_mapping.hp_fragment_address
        return cls(param, *(slice(end.start, end.start + end.numel) for end in ends))

    def cut(self, tensor: Tensor) -> Tensor:
        return tensor.detach().reshape(-1)[self.part]

    def slots(self, bound: dict[str, Any]) -> dict[str, Any]:
        """This piece's own. A copy of its part lets go of a whole tensor."""
        if self.part.stop - self.part.start == self.param.numel():
            return bound
        whole = (k for k, v in bound.items() if getattr(v, "shape", None) == self.param.shape)
        return bound | {key: self.cut(bound[key]).clone() for key in whole}

    def view(self, stretch: Tensor) -> Tensor:
        piece = stretch[self.place]
        return piece.view(self.param.shape) if len(piece) == self.param.numel() else piece


class Zero:
    """The wrapper and the optimizer in one."""

    #: The engine steps the groups of the state's own optimizer, so none need be kept equal to it.
    param_groups = ()

    def __init__(self, made: Any, replica: Replica, run: context.Run) -> None:
        self._engine = made[0] if isinstance(made, tuple) else made
        self._zero, self._run = self._engine.optimizer, run
        self._check(replica)
        groups = self._zero.bit16_groups
        self._params = [param for group in groups for param in group]
        self._pieces = [[_Piece.of(p) for p in group if p._hp_mapping] for group in groups]
        stretches = self._zero.single_partition_of_fp32_groups
        self._pieces_of = dict(zip(map(id, stretches), self._pieces, strict=True))
        self._elsewhere = [param for param in self._params if not param._hp_mapping]
        #: Where a state's slots are bound and read. A frozen parameter keeps those that it has.
        self.optim = types.SimpleNamespace(
            param_groups=[
                {"params": [replica.params[n] for n in one]} for one in replica.stepper.groups
            ],
            state=collections.defaultdict(dict),
        )
        self._zero.optimizer.register_step_pre_hook(self._show_pieces)
        self._zero.optimizer.register_step_post_hook(self._show_stretch)
        self._engine.set_gradient_accumulation_boundary(True)

    def _check(self, replica: Replica) -> None:
        plain = replica.optimizers[0] if len(replica.optimizers) == 1 else None
        inner = getattr(self._zero, "optimizer", None)
        theirs, ours = (list(map(id, getattr(o, "param_groups", ()))) for o in (inner, plain))
        if type(inner) is not type(plain) or theirs != ours:
            raise ValueError(
                f"{_WHERE} must step the state's one optimizer. Take an argument named "
                "`optimizer`, pass it to deepspeed.initialize, and name none in the config."
            )
        if type(plain) not in optim.ELEMENTWISE:
            raise ValueError(
                f"{_WHERE} flattens the parameters, which may change what {type(plain).__name__} "
                "computes. Use one of torch's element-wise optimizers, or ZeroRedundancyOptimizer."
            )
        if self._zero.cpu_offload or {p.dtype for p in replica.trainable.values()} != {
            torch.float32
        }:
            raise ValueError(
                f"{_WHERE} keeps a second copy of offloaded or non-float32 weights, which a state "
                "would lack. Keep them in float32 on the device, and add with_autocast()."
            )

    def __call__(self, batch: Any) -> Any:
        return self._engine(batch)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The engine's own refuses stage 2."""
        self._engine.set_gradient_accumulation_boundary(False)
        try:
            yield
        finally:
            self._engine.set_gradient_accumulation_boundary(True)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def finish_grad_sync(self) -> None:
        """Gather the whole gradient, which `grad` promises, and take it out of the engine."""
        from deepspeed.utils import safe_get_full_grad

        for param in self._params:
            param.grad = safe_get_full_grad(param)
        for number in range(len(self._pieces)):
            self._zero.averaged_gradients[number] = self._zero.all_grad_tensors[number] = None

    def step(self) -> None:
        if all(param.grad is None for param in self._params):
            return
        stretches, slots = self._zero.single_partition_of_fp32_groups, self.optim.state
        for number, (stretch, pieces) in enumerate(zip(stretches, self._pieces, strict=True)):
            self._zero.averaged_gradients[number] = [grad := torch.zeros_like(stretch)]
            for piece in pieces:
                stretch.detach()[piece.place] = piece.cut(piece.param)
                if piece.param.grad is not None:
                    grad[piece.place] = piece.cut(piece.param.grad)
                slots[piece.param] = piece.slots(slots[piece.param])
        for param in self._elsewhere:  # A checkpoint has bound the other ranks' slots too.
            slots.pop(param, None)
        # The engine clears the gradients before it steps the optimizer.
        self._moving = {id(param) for param in self._params if param.grad is not None}
        self._engine.step()
        if self._zero.overflow:
            self._run.warn_once(f"{_WHERE} has skipped an update whose gradient was not finite.")

    def _show_pieces(self, optimizer: Any, *_: Any) -> None:
        """Step a stretch piece by piece, so that each has its own step count and may stay still."""
        [group] = optimizer.param_groups
        [self._stretch], group["params"] = group["params"], []
        for piece in self._pieces_of[id(self._stretch)]:
            if id(piece.param) in self._moving:
                group["params"].append(view := piece.view(self._stretch.detach()))
                view.grad = piece.view(self._stretch.grad)
                optimizer.state[view] = self.optim.state[piece.param]

    def _show_stretch(self, optimizer: Any, *_: Any) -> None:
        optimizer.param_groups[0]["params"] = [self._stretch]
        optimizer.state.clear()
