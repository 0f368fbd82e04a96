"""The saved state: a flat dict whose keys never change, since distributed checkpoints fail on a new one."""

from collections.abc import Callable
from typing import Any

from ..basics import checks
from ..compute.dispatch import lookup_on_cpu
from ..orders.base import Fields, Order

KEYS = ("format", "order", "seed", "epoch", "position")

_OF_THE_DATA = {"size", "num_samples", "batches", "weights", "sizes", "indices", "items", "buckets", "lengths"}
_IN_A_STREAM = (
    "a stream or a mixture's source cannot grow. Keep the old size. To add items to a run, make it a MixtureSampler "
    "from its start, and give them to that as a new source"
)
_IN_MID_EPOCH = (
    "the state is from the middle of an epoch, or items were not just appended. Finish that epoch on the first {} "
    "items, and then load the state from its end"
)
_RESPLIT = (
    "it is a part of a split, which is then wholly new, so the run would train on held-out items. Keep the old split, "
    "and join a split of the new items to it. A split with stable=True can grow, but only if the run began with it"
)

State = dict[str, Any]


class OtherSequence(ValueError):
    """A state is whole, and belongs to another sampler. `fields` are those of its order that differ."""

    fields: list[str]


def fields(order: str) -> Fields:
    """The parts of an order's description, by name."""
    return dict(part.partition("=")[::2] for part in f"kind={order}".split())


def read(
    state: Any, order: Order, describe: Callable[[Order, int, int, int], str], endless: bool, safe_sizes: Any
) -> tuple[Order, int, int, int]:
    """The order, seed, epoch and position of a state, which must be whole, and be what `describe` makes of them.

    One from between two epochs may be of a smaller dataset, whose size is among the `safe_sizes` if those are given.
    """
    checks.state_keys(state, KEYS)
    if not isinstance(state["order"], str):
        raise TypeError(f"state['order'] must be a string, got {state['order']!r}")
    seed = checks.integer("state['seed']", state["seed"], 0, checks.MAX_SEED)
    epoch, position = (checks.integer(f"state[{name!r}]", state[name]) for name in ("epoch", "position"))
    order = order.restored(saved := fields(state["order"]), epoch * order.length + position, lookup_on_cpu)
    if state["order"] != (description := describe(order, seed, epoch, position)):
        mine = fields(description)
        grown = has_grown(saved, mine)
        reason = order.reconcile(saved, mine, epoch, epoch * order.length + position)
        names = [name for name in mine | saved if saved.get(name) != mine.get(name)]
        grown &= mine["kind"] == saved["kind"] == "mixture" or _OF_THE_DATA.issuperset(names)
        way = _against_growth(order, saved, position, safe_sizes) if grown else ""
        if grown and not way:
            return order, seed, epoch, position and order.length
        if names == ["weights"] and not reason:
            way = ". If set_weights was called, save those weights too, and set them before the state is loaded"
        if names or reason:
            pairs = ((name, saved.get(name, "unset"), mine.get(name, "unset")) for name in names)
            differences = (f"{name} is {theirs:.80} in the state but {ours:.80} here" for name, theirs, ours in pairs)
            error = OtherSequence(f"state['order'] is of another sequence: {reason or '; '.join(differences)}{way}")
            error.fields = names
            raise error
    return order, seed, epoch, position if endless else checks.integer("state['position']", position, 0, order.length)


def has_grown(saved: Fields, mine: Fields) -> bool:
    return saved.get("size", "").isdecimal() and int(saved["size"]) < int(mine.get("size", 0))


def _against_growth(order: Order, saved: Fields, position: int, safe_sizes: Any) -> str:
    """A sentence on why a state of a smaller dataset cannot be loaded, if it cannot."""
    if saved["kind"] == "mixture" or saved.keys() & {"endless", "epoch_size"}:
        cause = _IN_A_STREAM
    elif safe_sizes is not None and int(saved["size"]) not in safe_sizes:
        cause = _RESPLIT
    else:
        cause = _IN_MID_EPOCH.format(saved["size"]) if position and position != order.length_before(saved) else ""
    return cause and f". The dataset has grown, and {cause}"
