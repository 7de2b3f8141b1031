"""Ready-made sinks for `with_logging`. Each adds to what is there."""

from ddpfn.logs.files import CSV, JSONLines
from ddpfn.logs.tensorboard import TensorBoard

__all__ = ["CSV", "JSONLines", "TensorBoard"]
