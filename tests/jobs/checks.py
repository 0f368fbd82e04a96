"""For jobs whose functions named check_... run on every rank. Each rank prints the name of each that it passes."""

import contextlib
import warnings

import torch.distributed as dist


def gathered(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def disagreement(loop):
    """Whether this rank's loop finds that the ranks disagree."""
    try:
        list(loop)
    except RuntimeError as error:
        assert "disagree" in str(error)
        return True
    return False


@contextlib.contextmanager
def heard():
    """gpusample's warnings, as a list that is filled at the end."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(one.message) for one in caught if "gpusample " in str(one.message).replace(":", " ")]


def run(names):
    """A check fails on any warning from gpusample that it does not expect."""
    for name, check in list(names.items()):
        if name.startswith("check_"):
            with heard() as messages:
                check()
            assert messages == [], name
            print(f"passed {name}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
