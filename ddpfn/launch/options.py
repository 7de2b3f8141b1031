"""What a launch is asked for: its ranks, their devices, and the backend between them."""

import datetime
import importlib
from typing import Any, Self

import attrs
import torch
import torch.distributed as dist

from ddpfn.util import devices

_TIME_TO_REPORT = datetime.timedelta(seconds=120)


@attrs.frozen
class Options:
    #: The function that the user has called, for messages.
    where: str
    size: int
    #: The type of device, and the module that provides it, which a fresh process must import.
    kind: str
    provider: str
    #: Without an index, each rank has a device of its own.
    index: int | None
    #: None until `settled` has chosen.
    backend: str | None
    timeout: float
    #: Whether a launcher has started the ranks.
    joined: bool
    #: The function watches for SIGTERM, which must then not end its process.
    handles_sigterm: bool = False

    @property
    def limit(self) -> datetime.timedelta:
        """The timeout for torch's own waits. They include connecting, which needs a few seconds."""
        return datetime.timedelta(seconds=max(self.timeout, 3))

    @property
    def backend_limit(self) -> datetime.timedelta:
        """NCCL ends a process that times out, with no stack, so ddpfn's report must come first."""
        return self.limit if self.torch_backend == "gloo" else self.limit + _TIME_TO_REPORT

    @property
    def torch_backend(self) -> str:
        return "gloo" if self.backend in ("shm", "gloo") else f"cpu:gloo,{self.kind}:{self.backend}"

    @property
    def module(self) -> Any:
        importlib.import_module(self.provider)
        return torch.get_device_module(self.kind)

    def claim_device(self, index: int) -> torch.device:
        if self.kind == "cpu":
            return devices.CPU
        devices.select(self.module, index)
        return torch.device(self.kind, devices.current_index(self.module))

    def check_there_are(self, needed: int, found: int) -> None:
        if found < needed:
            share = f' share one with device="{self.kind}:0",' * bool(found)
            raise ValueError(
                f"{self.where}: {needed} {self.kind.upper()} devices are needed, and there are "
                f'{found}. Lower the world size,{share} or pass device="cpu".'
            )

    def with_backend(self, shared: bool) -> Self:
        """With its backend. `shared` says that some ranks have the same device."""
        serving = dist.Backend.backend_capability.items()
        others = [name for name, kinds in serving if self.kind in kinds and name != "fake"]
        default = dist.Backend.default_device_backend_map.get(self.kind, "gloo")
        # The accelerators' own backends refuse two ranks on one device.
        known = ["shm"] if self.kind == "cpu" else [] if shared else [default, *others]
        built = dist.is_backend_available
        allowed = [n for n in dict.fromkeys([*known, "gloo"]) if n == "shm" or built(n)]
        if self.backend not in (None, *allowed):
            place = f"one {self.kind} device that ranks share" if shared else self.kind
            raise ValueError(
                f"{self.where}: backend must be {' or '.join(map(repr, allowed))} on {place}, "
                f"got {self.backend!r}."
            )
        return attrs.evolve(self, backend=self.backend or allowed[0])


def choose(
    where: str, size: int, joined: bool, device: Any, backend: str | None, timeout: float
) -> Options:
    """Ranks that a launcher has started settle their devices and backend once they have met."""
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        device = torch.device(device)
        provider = torch.get_device_module(device.type).__name__
    except RuntimeError as error:
        raise ValueError(
            f'{where}: torch cannot run on device={device!r}. Pass "cpu" or an accelerator such '
            'as "cuda", after importing the package that provides it, if there is one.'
        ) from error
    options = Options(where, size, device.type, provider, device.index, backend, timeout, joined)
    if device.type == "cpu":
        return options.with_backend(shared=False)
    own = device.index is None
    needed = (1 if joined else size) if own else device.index + 1
    options.check_there_are(needed, options.module.device_count())
    if joined:
        options.with_backend(shared=False)
        return options
    return options.with_backend(shared=not own and size > 1)
