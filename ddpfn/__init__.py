"""Write the step once. Any number of ranks gives one process's answer, or says why it cannot."""

from ddpfn import logs, stored_names, testing  # noqa: F401
from ddpfn.checkpoint.weights import load_weights
from ddpfn.core.collectives import all_gather, all_sum, current_step, device, rank, world_size
from ddpfn.core.hook import Moment
from ddpfn.data.self_sharded import Shard
from ddpfn.metrics import Gather, Max, Mean, Min, Sum
from ddpfn.run.api import on_ranks, run_distributed
from ddpfn.run.feeding import batches
from ddpfn.run.result import Result
from ddpfn.state.state import TrainState
from ddpfn.step import Step, compose
from ddpfn.train.api import eval_step, grad, train_step
from ddpfn.transforms.compute import (
    with_allreduce_metrics,
    with_audit,
    with_donation,
    with_local_statistics,
    with_no_sync,
    with_sync_batchnorm,
    wrap_with,
)
from ddpfn.transforms.data import with_batches, with_rows, with_sharded_sampler
from ddpfn.transforms.hooks import (
    with_best_state,
    with_early_stopping,
    with_hook,
    with_schedule,
    with_validation,
)
from ddpfn.transforms.inside import (
    with_autocast,
    with_compile,
    with_loss,
    with_skip_nonfinite,
    with_update,
)
from ddpfn.transforms.run import (
    with_checkpoints,
    with_logging,
    with_mesh,
    with_outputs,
    with_state,
    with_virtual_ranks,
)
from ddpfn.util.exceptions import SplitError, SplitWarning

__all__ = [
    "Gather",
    "Max",
    "Mean",
    "Min",
    "Moment",
    "Result",
    "Shard",
    "SplitError",
    "SplitWarning",
    "Step",
    "Sum",
    "TrainState",
    "all_gather",
    "all_sum",
    "batches",
    "compose",
    "current_step",
    "device",
    "eval_step",
    "grad",
    "load_weights",
    "logs",
    "on_ranks",
    "rank",
    "run_distributed",
    "testing",
    "train_step",
    "with_allreduce_metrics",
    "with_audit",
    "with_autocast",
    "with_batches",
    "with_best_state",
    "with_checkpoints",
    "with_compile",
    "with_donation",
    "with_early_stopping",
    "with_hook",
    "with_local_statistics",
    "with_logging",
    "with_loss",
    "with_mesh",
    "with_no_sync",
    "with_outputs",
    "with_rows",
    "with_schedule",
    "with_sharded_sampler",
    "with_skip_nonfinite",
    "with_state",
    "with_sync_batchnorm",
    "with_update",
    "with_validation",
    "with_virtual_ranks",
    "world_size",
    "wrap_with",
]
