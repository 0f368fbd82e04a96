"""killed.py STEPS SCRIPT ARG...: run a script, and SIGKILL this rank and its workers in that optimizer step."""

import itertools
import os
import runpy
import signal
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook

if __name__ == "__main__":
    last, sys.argv, steps = int(sys.argv[1]), sys.argv[2:], itertools.count(1)
    assert os.getpgrp() == os.getpid(), "the process group must be this rank's own"
    register_optimizer_step_post_hook(
        lambda *_: os.killpg(os.getpid(), signal.SIGKILL) if next(steps) == last else None
    )
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
