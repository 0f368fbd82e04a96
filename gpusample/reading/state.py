"""The saved state: a flat dict whose keys never change, since distributed checkpoints fail on a new one."""

from collections.abc import Callable
from typing import Any

from ..basics import checks
from ..compute.dispatch import lookup_on_cpu
from ..orders.base import Fields, Order

KEYS = ("format", "order", "seed", "epoch", "position")

State = dict[str, Any]


class OtherSequence(ValueError):
    """A state is whole, and belongs to another sampler. `fields` are those of its order that differ."""

    fields: list[str]


def fields(order: str) -> Fields:
    """The parts of an order's description, by name."""
    return dict(part.partition("=")[::2] for part in f"kind={order}".split())


def read(
    state: Any, order: Order, describe: Callable[[Order, int, int, int], str], endless: bool
) -> tuple[Order, int, int, int]:
    """The order, seed, epoch and position of a state, which must be whole, and be what `describe` makes of them."""
    checks.state_keys(state, KEYS)
    if not isinstance(state["order"], str):
        raise TypeError(f"state['order'] must be a string, got {state['order']!r}")
    seed = checks.integer("state['seed']", state["seed"], 0, checks.MAX_SEED)
    epoch, position = (checks.integer(f"state[{name!r}]", state[name]) for name in ("epoch", "position"))
    order = order.restored(saved := fields(state["order"]), epoch * order.length + position, lookup_on_cpu)
    if state["order"] != (description := describe(order, seed, epoch, position)):
        mine = fields(description)
        _compare(saved, mine, order.reconcile(saved, mine, epoch, epoch * order.length + position))
    return order, seed, epoch, position if endless else checks.integer("state['position']", position, 0, order.length)


def _compare(saved: Fields, mine: Fields, reason: str | None) -> None:
    names = [name for name in mine | saved if saved.get(name) != mine.get(name)]
    if names or reason:
        pairs = ((name, saved.get(name, "unset"), mine.get(name, "unset")) for name in names)
        differences = (f"{name} is {theirs:.80} in the state but {ours:.80} here" for name, theirs, ours in pairs)
        error = OtherSequence(f"state['order'] is of another sequence: {reason or '; '.join(differences)}")
        error.fields = names
        raise error
