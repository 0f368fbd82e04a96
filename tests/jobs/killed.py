"""killed.py STEPS SCRIPT ARG...: run a script, and SIGKILL this rank and its workers in that step or graph replay."""

import itertools
import os
import runpy
import signal
import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

if __name__ == "__main__":
    last, sys.argv, steps = int(sys.argv[1]), sys.argv[2:], itertools.count(1)
    assert os.getpgrp() == os.getpid(), "the process group must be this rank's own"

    def stepped(*_):
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()) and next(steps) == last:
            os.killpg(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(stepped)
    replay = torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (replay(graph), stepped())
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
