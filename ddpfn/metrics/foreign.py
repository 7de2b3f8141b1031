"""torchmetrics objects as values."""

from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn.util import tree


@attrs.frozen
class TorchMetric(tree.Leaf):
    """The object's state so far, and a blank copy to compute with.

    States are merged as torchmetrics merges those of processes. Its `merge_state` refuses many of
    its own metrics, so this uses the private `_reductions` and `_update_count`.
    """

    rows: dict[str, Any]
    blank: Any

    @classmethod
    def take(cls, metric: Any, key: str) -> "TorchMetric":
        reductions = getattr(metric, "_reductions", {}).values()  # A collection has none.
        averaged = any(getattr(f, "__name__", "") == "dim_zero_mean" for f in reductions)
        nested = any(hasattr(child, "metric_state") for child in list(metric.modules())[1:])
        if averaged or nested or not metric.metric_state:
            raise TypeError(
                f"Metric {key!r}, a {type(metric).__name__}, averages its state or keeps it in "
                "other metrics, so it cannot be merged exactly. Return those metrics under keys of "
                "their own, or use ddpfn.Gather(predictions, targets, then=...)."
            )
        rows = tree.map_tensors(lambda t: t.detach().clone(), metric.metric_state)
        for name, value in rows.items():
            if isinstance(value, Tensor) and metric._reductions[name] is None:
                rows[name] = value[None]  # Its compute() merges a stack of such states.
        # An object that lives across steps would otherwise bring its earlier rows again.
        metric.reset()
        return cls(rows, metric.clone())

    @property
    def keeps_rows(self) -> bool:
        """Whether some of its state is joined, and not added up."""
        reductions = self.blank._reductions.values()
        return any(getattr(one, "__name__", "dim_zero_cat") == "dim_zero_cat" for one in reductions)

    def merge(self, other: "TorchMetric") -> "TorchMetric":
        rows = {}
        for name, reduce in other.blank._reductions.items():
            a, b = self.rows[name], other.rows[name]
            if isinstance(a, list):
                rows[name] = a + b
            elif reduce is None or getattr(reduce, "__name__", "") == "dim_zero_cat":
                rows[name] = torch.cat([a, b.to(a.device)])
            else:
                rows[name] = reduce(torch.stack(torch.broadcast_tensors(a, b.to(a.device))))
        return TorchMetric(rows, other.blank)

    def compute(self) -> Any:
        metric = self.blank.clone()
        for name, value in tree.map_tensors(lambda t: t.to(metric.device), self.rows).items():
            setattr(metric, name, value)
        metric.distributed_available_fn = lambda: False  # Its own sync would count rows again.
        metric._update_count = 1  # It warns when computed without an update.
        return tree.map_tensors(lambda t: t.item() if t.ndim == 0 else t.cpu(), metric.compute())
