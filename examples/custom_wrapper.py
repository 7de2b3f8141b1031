"""A data-parallel wrapper of your own. It needs no base class: see docs/wrappers.md."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import ddpfn


class FlatAllReduce(nn.Module):
    """Averages all gradients in one all-reduce, after backward."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        return self.module(*inputs)

    def no_sync(self):
        # Nothing to switch off: ddpfn calls finish_grad_sync only after the last micro-batch.
        return contextlib.nullcontext()

    def finish_grad_sync(self):
        grads = [p.grad for p in self.parameters() if p.requires_grad]
        flat = torch.cat([grad.flatten() for grad in grads]) / dist.get_world_size()
        dist.all_reduce(flat)
        for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(mean.view_as(grad))


torch.manual_seed(0)
inputs = torch.randn(103, 8)
model = nn.Linear(8, 1)
train = ddpfn.compose(
    ddpfn.train_step(lambda model, x: F.mse_loss(model(x), x.sum(1, keepdim=True))),
    ddpfn.with_state(ddpfn.TrainState.create(model, torch.optim.SGD(model.parameters(), lr=0.1))),
    ddpfn.with_sharded_sampler(inputs, 25, epochs=5),
    ddpfn.with_no_sync(3),
    ddpfn.wrap_with(FlatAllReduce),
)
ddpfn.testing.assert_equivalent(train, processes=True)
result = ddpfn.run_distributed(train, world_size=2, device="cpu")
print(f"It agrees with one process. The last epoch's loss is {result.metrics['loss']:.4f}.")
