"""Take a traced scalar apart into the terms that were added to make it."""

import math
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn.loss.trace import Event, quotient
from ddpfn.metrics.values import wide
from ddpfn.util import devices, torch_private

#: A Python number, or a tensor on a device, where reading it would wait.
Number = Any
Site = tuple[str, int | None]
Shapes = tuple[tuple[int, ...], ...]
_UNKNOWN: Site = ("unknown", None)


@attrs.frozen
class Term:
    """The scalar has `factor * value` in it. The other fields are what the trace saw of a count."""

    value: Any
    factor: float = 1
    site: Site = _UNKNOWN
    #: "mean", "sum" or "", and the shape of the tensor that was reduced.
    reduction: str = ""
    shape: tuple[int, ...] = ()
    #: What a mean has divided by, up to a constant.
    length: Number = None
    #: What a sum was then divided by. It is `max(counted + padding, floor)`.
    divisor: Number = None
    counted: Number = None
    padding: float = 0
    floor: float = 0
    #: The product of all the tensors that the term was divided by.
    divisors: Number = 1
    #: The count is of targets, of a mask or of selected rows, rather than of a tensor's size.
    #: Then this is the most that it could be, which is known without waiting for a device.
    most: int | None = None
    #: On one row, a plain divisor of 1 may be its length, or `max(count, 1)` with this count.
    may_count: Number = None
    #: For a term under a threshold, such as a clamp: a tensor that says whether that changed it.
    bent: Tensor | None = None
    #: Each function in it that is not linear in a mean or a sum, such as a root. For each of that
    #: function's arguments, the shapes that were reduced. If all hold rows, no weight is right.
    curves: tuple[tuple[Shapes, ...], ...] = ()


@attrs.define(eq=False)
class _Node:
    tensor: Any
    event: Event | None = None
    operands: tuple[Any, ...] = ()
    #: 2 if a mean or a quotient went into it, 1 if only a sum did, and otherwise 0.
    weight: int = 0

    @property
    def op(self) -> str:
        return self.event.op if self.event else ""


class Scalars:
    """How each scalar of one trace was made."""

    def __init__(self, events: list[Event], rows: int = 0) -> None:
        self._rows = rows
        self._nodes: dict[int, _Node] = {}
        self._selected: set[int] = set()
        #: Scalars that Python has looked at, each with the number that it was compared to, if any.
        self._read: list[tuple[_Node, tuple[Any, ...]]] = []
        self._divided_by: list[float] = []
        self.compiled = False
        for event in events:
            if event.op == "select":
                self._selected.update(event.shape[:1])
            elif event.op == "read":
                self._read.append((node := self._node(event.operands[0]), event.operands[1:]))
                if type(event.out) is float:  # Each float is an object of its own.
                    self._nodes[id(event.out)] = node
            else:
                self._add(event)

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return self._nodes.get(id(value)) or self._nodes.setdefault(id(value), _Node(value))

    def _add(self, event: Event) -> None:
        operands = tuple(map(self._node, event.operands))
        if event.before is not None:
            operands[0].tensor = event.before
        weight = max((one.weight for one in operands if type(one) is _Node), default=0)
        if event.op in ("sum", "mean"):
            self.compiled |= event.site[1] is None
            weight = max(weight, 1 + (event.op == "mean"))
        if event.op == "div" and type(operands[-1]) is not _Node:
            self._divided_by.append(operands[-1])
        weight = 2 if weight and event.op == "div" else weight
        self._nodes[id(event.out)] = _Node(event.out, event, operands, weight)

    def terms(self, scalar: Any) -> list[Term]:
        """A scalar that the trace did not see being made is one term, of which nothing is known."""
        if (root := self._nodes.get(id(scalar))) is None:
            return [Term(scalar)]
        return self._terms_of(root, _Path(detached=not isinstance(scalar, Tensor)))

    def _terms_of(self, root: _Node, path: "_Path") -> list[Term]:
        found: list[Term] = []
        todo, previous = [(root, path)], path
        while todo:
            node, path = todo.pop()
            if type(node) is not _Node:
                found += [self._term(_Node(torch.tensor(1.0)), path.times(node))] if node else []
                continue
            if not node.tensor.requires_grad and not path.detached:
                path = attrs.evolve(path, detached=True)
            if _may_be_opened(node) and (parts := list(_parts(node, path))):
                todo += reversed(parts)
                continue
            term = self._term(node, path)
            if node.op in ("floor", "bend") and node.weight:
                term = self._with_what_it_bends(term, node)
            elif found and path.divisors == previous.divisors and _are_chunks(found[-1], term):
                term = _joined(found.pop(), term)
            found.append(term)
            previous = path
        return found

    def _with_what_it_bends(self, term: Term, node: _Node) -> Term:
        """While all slices are on one side of a threshold, they add up as what is under it does."""
        nodes = [one for one in node.operands if type(one) is _Node]
        main = max(nodes, key=lambda one: (one.tensor.requires_grad, one.weight))
        bent = ((node.tensor != main.tensor) & ~node.tensor.isnan()).reshape(())
        inner = [one for one in self._terms_of(main, _Path()) if one.reduction]
        like = inner[0] if len(inner) == 1 and term.most is None else term
        bent = bent if like.bent is None else bent + 2 * like.bent
        return attrs.evolve(like, value=term.value, factor=term.factor, bent=bent)

    def _term(self, node: _Node, path: "_Path") -> Term:
        value, event = node.tensor, node.event
        value = value.detach() if path.detached and value.requires_grad else value
        for one in path.multipliers:
            value = value * one.tensor.reshape(())
        tensors = [one for one in path.divisors if type(one) is _Node]
        for one in tensors:
            value = quotient(value, one.tensor.reshape(()))
        fields: dict[str, Any] = {}
        if event is not None and event.op in ("sum", "mean"):
            fields.update(site=event.site, reduction=event.op, shape=event.shape)
            if event.counted is not None:
                fields.update(length=_count(event.counted), most=math.prod(event.shape))
            elif event.op == "mean":
                length = event.shape[0] if event.shape else 1
                fields.update(length=length, most=length if length in self._selected else None)
        if tensors:
            fields["divisors"] = math.prod(_count(one.tensor.reshape(())) for one in tensors)
        # The innermost divisor that was itself counted is the likeliest to be the count.
        divisors = sorted(path.divisors[::-1], key=lambda one: not _weight(one))
        if divisors and (_weight(divisors[0]) or "length" not in fields):
            fields |= self._division(divisors[0], value, fields.get("shape", ()))
        if curves := tuple(_curves(node, path)):
            fields["curves"] = curves
        return Term(value.reshape(()) if value.ndim else value, path.factor, **fields)

    def _hidden_count(self, divisor: float, value: Tensor, shape: tuple[int, ...]) -> Any:
        """The count for which `max(count, 1)` may have given a plain 1, and whether it is sure."""
        if not 0 < divisor <= 1:
            return None, False
        reads = [(node, than) for node, than in self._read if node.weight]
        if 0 in shape or (any(not node.tensor for node, _ in reads) and not value):
            return 0, True
        sums = [(node, than) for node, than in reads if node.weight == 1]
        compared = [node for node, than in sums if than == (divisor,)]
        only_use = compared and self._divided_by.count(divisor) == 1
        sure = only_use or not (self._rows == 1 or shape[:1] == (1,))
        nodes = compared or [node for node, than in sums if not than]
        counts = {node.tensor.item() for node in nodes if not node.tensor.requires_grad}
        low = [count for count in counts if 0 <= count <= divisor]
        return (low[0], sure) if len(low) == 1 else (None, False)

    def _division(self, divisor: Any, value: Tensor, shape: tuple[int, ...]) -> dict[str, Any]:
        if type(divisor) is not _Node:
            count, sure = self._hidden_count(divisor, value, shape)
            if not sure:
                return {"divisor": divisor, "counted": divisor, "may_count": count}
            return {"divisor": divisor, "counted": count, "floor": divisor}
        fields: dict[str, Any] = {"divisor": _count(divisor.tensor.reshape(()))}
        node = divisor
        while node.op in ("same", "detach", "floor", "add"):
            inner, *others = sorted(node.operands, key=lambda one: not _weight(one))
            if others:
                name, other = "floor" if node.op == "floor" else "padding", others[0]
                if name in fields or type(inner) is not _Node or _weight(other):
                    break
                fields[name] = float(getattr(other, "tensor", other))
            node = inner
        if node.weight and not node.tensor.requires_grad:
            fields["most"] = math.prod(node.event.shape) if node.event else 1
        return fields | {"counted": _count(node.tensor.reshape(()))}


@attrs.frozen
class _Path:
    """What has been done to a node on its way into the whole scalar."""

    factor: float = 1
    multipliers: tuple[_Node, ...] = ()
    #: Nodes and numbers, the outermost first. The numbers are in `factor` too.
    divisors: tuple[Any, ...] = ()
    #: No gradient flows from here on, though it may to the multipliers and divisors so far.
    detached: bool = False

    def _held(self, other: Any) -> Any:
        if self.detached and type(other) is _Node and other.tensor.requires_grad:
            return attrs.evolve(other, tensor=other.tensor.detach())
        return other

    def times(self, other: Any) -> "_Path":
        if type(other) is _Node:
            return attrs.evolve(self, multipliers=(*self.multipliers, self._held(other)))
        return attrs.evolve(self, factor=self.factor * other)

    def over(self, other: Any) -> "_Path":
        factor = self.factor if type(other) is _Node else self.factor / (other or 1)
        return attrs.evolve(self, factor=factor, divisors=(*self.divisors, self._held(other)))


def _may_be_opened(node: _Node) -> bool:
    """Backward from its parts would skip its custom autograd function, or a hook on it."""
    if node.event is None or not node.tensor.requires_grad:
        return node.event is not None
    return node.event.recorded and not torch_private.has_hooks(node.tensor)


def _count(tensor: Tensor) -> Number:
    """A float, since torch would round the product of an integer tensor and a factor to 32 bits."""
    count = wide(tensor)
    return count.to(devices.widest_float(count.device)) if isinstance(count, Tensor) else count


def _weight(operand: Any) -> int:
    return operand.weight if type(operand) is _Node else 0


def _parts(node: _Node, path: _Path) -> Iterator[tuple[Any, _Path]]:
    """What `node` is a weighted sum of. It has no parts if it is a term by itself."""
    op, operands = node.op, node.operands
    if op in ("add", "sub", "rsub", "neg", "same"):
        signs = {"sub": (1, -1), "rsub": (-1, 1), "neg": (-1,)}.get(op, (1, 1))
        # A cast to an integer rounds, and so is not linear.
        if op != "same" or node.tensor.is_floating_point():
            yield from ((one, path.times(sign)) for one, sign in zip(operands, signs, strict=False))
    elif op == "detach":
        yield operands[0], attrs.evolve(path, detached=True)
    elif op == "mul":
        main, other = sorted(operands, key=lambda one: -getattr(one, "weight", -1))
        if type(other) is not _Node or main.weight > other.weight:
            yield main, path.times(other)
    elif op == "div" and type(operands[0]) is _Node:
        yield operands[0], path.over(operands[1])
    elif op in ("sum", "mean") and operands and operands[0].weight:
        # It has reduced a stack of scalars, or one scalar, as in `loss.mean()`.
        items = operands[0].operands if operands[0].op == "stack" else operands
        each = path.over(len(items)) if op == "mean" and len(items) > 1 else path
        yield from ((item, each) for item in items)


def _curves(node: _Node, path: _Path) -> Iterator[tuple[Shapes, ...]]:
    """As `Term.curves`. Without a gradient, a factor or a divisor may be a count, and so exact."""
    if node.op == "curve" and node.weight:
        yield (_reduced(node),)
    factors = [*path.multipliers, *(node.operands if node.op == "mul" else [node])]
    if len(learning := [one for one in factors if _weight(one) and one.tensor.requires_grad]) > 1:
        yield tuple(map(_reduced, learning))
    for divisor in path.divisors:
        if _weight(divisor) and divisor.tensor.requires_grad:
            yield (_reduced(divisor),)


def _reduced(node: _Node) -> Shapes:
    """The shapes of the tensors whose means and sums went into `node`."""
    shapes, todo, seen = [], [node], set()
    while todo:
        if _weight(one := todo.pop()) and id(one) not in seen:
            seen.add(id(one))
            shapes += [one.event.shape] if one.event and one.op in ("sum", "mean") else []
            todo += one.operands
    return tuple(shapes)


def _are_chunks(a: Term, b: Term) -> bool:
    """Whether two terms with one divisor are sums from one loop, as of a chunked cross-entropy."""
    alike = (a.site, a.factor, a.reduction) == (b.site, b.factor, "sum")
    return alike and a.site[1] is not None and None not in (a.most, b.most) and a.bent is None


def _joined(a: Term, b: Term) -> Term:
    return attrs.evolve(
        a, value=a.value + b.value, shape=(math.prod(a.shape) + math.prod(b.shape),)
    )


def merged(terms: list[Term]) -> Term:
    """The terms of a loop over rows, as one. Their number differs from slice to slice."""
    first = terms[0]
    factor = first.factor if all(term.factor == first.factor for term in terms) else 1
    # A constant is in float32, whatever the other terms are in.
    is_double = any(getattr(term.value, "dtype", None) is torch.float64 for term in terms)
    values = (term.value.double() if is_double else term.value for term in terms)
    value = sum(
        v * (t.factor / factor if factor else 1) for v, t in zip(values, terms, strict=True)
    )
    return Term(value, factor, first.site)
