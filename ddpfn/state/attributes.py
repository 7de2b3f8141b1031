"""What a working copy holds outside its parameters and buffers, which no state has."""

from collections.abc import Iterator
from typing import Any

from ddpfn.state.copying import tensors_of
from ddpfn.state.replica import Replica
from ddpfn.util import memo, torch_private


def places(replica: Replica) -> Iterator[tuple[str, dict[str, Any]]]:
    """The dicts that hold such attributes, each with the start of their names."""
    for path, module in replica.model.named_modules():
        prefix = f"model.{path}." if path else "model."
        yield prefix, vars(module)
        yield prefix, torch_private.buffer_table(module)  # One that was None is in no state.
    for path, tensor in tensors_of(replica.model).items():
        if path in replica.params or path in replica.buffers:
            yield f"model.{path}.", vars(tensor)


def values(replica: Replica) -> dict[str, Any]:
    """By names such as `model.head.count`."""
    in_state = {(id(torch_private.buffer_table(m)), key) for m, key in replica.all_buffer_places}
    return {
        prefix + key: value
        for prefix, table in places(replica)
        for key, value in table.items()
        if memo.is_users_attribute(key) and key not in ("training", "forward")
        if (id(table), key) not in in_state
    }


def marks(replica: Replica) -> dict[str, Any]:
    known: dict[int, Any] = {}  # Every layer of a large model may hold one config.
    found = values(replica)
    for value in found.values():
        if id(value) not in known:
            known[id(value)] = memo.mark(value)
    return {name: known[id(value)] for name, value in found.items()}


def put(replica: Replica, new: dict[str, Any]) -> None:
    """Give a working copy these `values` of another."""
    by_prefix: dict[str, list[dict[str, Any]]] = {}
    for prefix, table in places(replica):
        by_prefix.setdefault(prefix, []).append(table)
    for name, value in new.items():
        prefix, _, key = name.rpartition(".")
        if tables := by_prefix.get(f"{prefix}."):
            next((table for table in tables if key in table), tables[0])[key] = value
