"""Random runs of stops, loads, seeks, peeks, errors and new sizes, against one rank that is never interrupted."""

import contextlib
import functools
import json
import random

import pytest
import torch

from stacks import DATA_LOADERS, FORKING, STACKS, listed, point
from support import SAMPLERS

pytestmark = pytest.mark.filterwarnings("ignore:.*gpusample")

N = 61


class Run:
    """Ranks in step. The model is one epoch and one position, with the uninterrupted sequence."""

    def __init__(self, seed, stacks):
        self.random, self.stacks = random.Random(seed), stacks
        self.make = functools.partial(SAMPLERS[self.random.choice(list(SAMPLERS))], N)
        whole = self.make(seed=1)
        self.epochs = [list(whole) for _ in range(40)]
        self.bad = set(self.random.sample(self.epochs[0], 2))
        self.epoch, self.position, self.saved = 0, 0, [self.make(seed=1).state_dict()]
        self.restart()

    def restart(self):
        """A new job, with other sizes and another seed, that has only the last checkpoint."""
        stack, self.pad = self.random.choice(self.stacks), self.random.random() < 0.5
        self.world = self.random.randint(1, 2 if stack in FORKING else 4)
        self.size = 1 if stack == "sampler" else self.random.randint(1, 9)
        self.failing = self.bad if stack in DATA_LOADERS else set()
        self.samplers = [self.make(seed=9, rank=r, num_replicas=self.world, pad=self.pad) for r in range(self.world)]
        self.loops = [STACKS[stack](s, self.size, *filter(None, [self.failing])) for s in self.samplers]
        self.iterators = None
        self.load(self.saved[-1])

    def load(self, state):
        for loop in self.loops:
            loop.load_state_dict(json.loads(json.dumps(state)))
        self.epoch, self.position = state["epoch"], state["position"]
        self.steps_since_load = 0

    def roll_back(self):
        self.load(self.random.choice([state for state in self.saved if state["position"] < N]))

    def save(self):
        self.saved.append(self.loops[-1].state_dict())

    def seek(self):
        if self.position < N:
            self.position, self.steps_since_load = self.random.randrange(N), 0
            for sampler in self.samplers:
                sampler.seek(self.position)

    def peek(self):
        """Through the loop itself or torch's loader. It shows what a new loop would start with."""
        rank, size = self.random.randrange(self.world), self.random.choice([1, 4, 100])
        loop = self.loops[rank]
        if self.random.random() < 0.5:
            workers = self.random.randrange(2) if self.stacks is FORKING else 0
            loop = torch.utils.data.DataLoader(range(999), size, sampler=self.samplers[rank], num_workers=workers)
        shown = []
        for _ in range(2):
            with contextlib.suppress(OSError):
                shown.append(listed(next(iter(loop), [])))
        assert shown[:1] == shown[1:]

    def look(self):
        """Inside a running loop, an iterator that has a name is no training either."""
        if self.iterators and self.steps_since_load and self.position < N and not self.failing:
            iterator = iter(self.random.choice(self.loops))
            next(iterator, None)

    def step(self):
        if self.position == N:
            assert [next(iterator, None) for iterator in self.iterators or ()] in ([], [None] * self.world)
            self.epoch, self.position, self.iterators = self.epoch + 1, 0, None
        self.iterators = self.iterators or list(map(iter, self.loops))
        rest = self.epochs[self.epoch][self.position :]
        rest += self.epochs[self.epoch][: -len(rest) % self.world * self.pad]
        for rank, iterator in enumerate(self.iterators):
            expected = rest[rank :: self.world][: self.size]
            if self.failing & set(expected):
                with pytest.raises(OSError):
                    next(iterator)
            else:
                assert listed(next(iterator, [])) == expected
        self.steps_since_load += 1
        self.position = min(N, self.position + self.size * self.world)
        if len(rest) < self.world:  # a rank's loop has ended, and no seek or load can revive it
            assert [next(iterator, None) for iterator in self.iterators] == [None] * self.world
            self.iterators = None

    def play(self, moves):
        kinds = {self.step: 12, self.save: 3, self.restart: 1, self.roll_back: 1, self.seek: 1, self.peek: 2}
        kinds[self.look] = 1
        for move in self.random.choices(list(kinds), list(kinds.values()), k=moves):
            move()
            assert [point(loop) for loop in self.loops] == [(self.epoch, self.position)] * self.world, move.__name__


@pytest.mark.parametrize("seed", range(100))
def test_a_random_run_sees_what_an_uninterrupted_rank_does(seed):
    Run(seed, [stack for stack in STACKS if stack not in FORKING]).play(100)


@pytest.mark.parametrize("seed", range(4))
def test_so_does_one_with_workers(seed):
    Run(seed, FORKING).play(40)
