"""Random programs whose loops are left early, against the rules of docs/loops.md."""

import functools
import itertools
import random

import pytest
import torch

import gpusample as gs
from stacks import FORKING, STACKS, flat, listed, point

pytestmark = pytest.mark.filterwarnings("ignore:.*third time")

N = 2100  # a little over two of a mixture's stretches, at whose edges a reweight takes effect


def torchs(sampler, size):
    return torch.utils.data.DataLoader(range(2 * N), size, sampler=sampler, collate_fn=list)


LOOPS = [torchs, *(make for name, make in STACKS.items() if name not in (*FORKING, "sampler"))]


class Model:
    """The rules in their plainest form, for ranks that stay in step."""

    def __init__(self, stream, world):
        self.stream, self.world = stream, world
        self.start = self.state = (0, 0)  # of the next loop, and what a state holds
        self.loaded, self.left, self.chosen = False, None, None

    def after_a_loop(self, reached, batches, size, reweighted):
        self.state = reached
        if reached[1] == N:
            self.start, self.loaded, self.left = (reached[0] + (self.chosen != reached[0]), 0), False, None
        elif reweighted or (self.stream and batches > 1):
            self.start, self.loaded = reached, False
        elif batches > 1:
            if not (self.world > 1 or self.loaded) or self.left == size:
                self.start, self.loaded = (reached[0] + (self.chosen != reached[0]), 0), False
            self.left = size

    def load(self, place):
        self.state, self.start = place, (place[0] + 1, 0) if place[1] == N else place
        self.loaded, self.left = True, None


class Program:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.world, self.stream, self.stack = pick.choice([1, 2]), pick.random() < 0.4, pick.choice(LOOPS)
        self.options = {"epoch_size" if self.stream else "num_samples": N, "seed": 1}
        self.stages, self.held, self.size = {}, [], 150
        self.build()

    def build(self):
        make = functools.partial(gs.MixtureSampler, [N, N], num_replicas=self.world, **self.options)
        self.samplers, self.model = [make(rank=rank) for rank in range(self.world)], Model(self.stream, self.world)

    def expected(self, epoch, position, rank):
        whole = gs.MixtureSampler([N, N], stages=self.stages, **self.options).indices(epoch=epoch)
        return whole[position + rank :: self.world][: self.size].tolist()

    def reweight(self, epoch, position):
        weights = [self.random.randint(1, 9), 5]
        self.stages = {at: old for at, old in self.stages.items() if at < epoch * N + position}
        self.stages[{sampler.reweight(weights) for sampler in self.samplers}.pop()] = weights

    def loop(self):
        """Of any length. It may look at its own data, and may reweight beside its `break`."""
        (epoch, position), pick = self.model.start, self.random
        most, looks, reweights = (
            pick.choice([1, 2, 3, 99]),
            pick.random() < 0.3,
            pick.choice([None] * 4 + ["in", "after"]),
        )
        loops, count = [self.stack(sampler, self.size) for sampler in self.samplers], 0
        steps = zip(*loops, strict=True)
        for batches in steps:
            assert list(map(listed, batches)) == [self.expected(epoch, position, rank) for rank in range(self.world)]
            position, count = min(N, position + self.size * self.world), count + 1
            if looks:
                flat(itertools.islice(loops[0], pick.choice([1, 2, 99])))
            assert {point(sampler) for sampler in self.samplers} == {(epoch, position)}
            if count == most:
                if reweights == "in":
                    self.reweight(epoch, position)
                break
        self.held = [*self.held[-2:], steps] if pick.random() < 0.5 else []
        del steps
        if reweights == "after":
            self.reweight(epoch, position)
        self.model.after_a_loop(
            (epoch, position), count, self.size, reweights == "after" or (reweights and count == most)
        )

    def peek_on_one_rank(self):
        shown = next(iter(self.stack(self.samplers[0], self.size)))
        assert listed(shown) == self.expected(*self.model.start, 0)

    def warm_up_on_one_rank(self):
        """It is safe between whole epochs and after a load, if a whole loop follows."""
        if not self.stream and self.model.left is None and (self.world > 1 or self.model.loaded):
            epoch, position = self.model.start
            if position + 3 * self.size * self.world < N:
                flat(itertools.islice(self.stack(self.samplers[0], self.size), 2))
                for rank, sampler in enumerate(self.samplers):
                    assert flat(self.stack(sampler, self.size))[: self.size] == self.expected(epoch, position, rank)
                self.model.after_a_loop((epoch, N), 99, self.size, False)

    def new_batch_size(self):
        self.size = self.random.choice([100, 150, 400])

    def set_epoch(self):
        model = self.model
        model.chosen = model.state[0] + self.random.randint(1, 2)
        for sampler in self.samplers:
            sampler.set_epoch(model.chosen)
        model.start = model.state = (model.chosen, 0)
        model.loaded, model.left = False, None

    def skip(self):
        if self.model.chosen is None:
            samples, (epoch, position) = self.random.choice([10, 700, 2500]), self.model.state
            for sampler in self.samplers:
                sampler.skip(samples)
            epochs, position = divmod(position + samples * self.world - 1, N)
            self.model.load((epoch + epochs, position + 1))

    def resume(self):
        state, self.held = self.samplers[-1].state_dict(), []
        self.build()
        for sampler in self.samplers:
            sampler.load_state_dict(state)
        self.model.load((state["epoch"], state["position"]))

    def play(self, moves):
        kinds = {self.loop: 8, self.peek_on_one_rank: 1, self.warm_up_on_one_rank: 2, self.new_batch_size: 1}
        kinds |= {self.set_epoch: 0.5, self.skip: 1, self.resume: 2}
        for move in self.random.choices(list(kinds), list(kinds.values()), k=moves):
            move()
            assert {point(sampler) for sampler in self.samplers} == {self.model.state}, move.__name__


@pytest.mark.parametrize("seed", range(150))
def test_a_random_program_follows_the_rules(seed):
    Program(seed).play(16)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("hold", [False, True])
def test_each_loop_that_is_left_has_a_new_shuffle_or_starts_again_or_goes_on_with_its_stream(stack, hold):
    def rounds(**options):
        loop, held = STACKS[stack](gs.RandomSampler(40, seed=1, **options), 1), []
        for _ in range(3):
            held = [*held, iter(loop)] if hold else [iter(loop)]
            yield flat(itertools.islice(held[-1], 3))

    assert list(rounds()) == [gs.Permutation(40, 1, epoch=epoch)[:3].tolist() for epoch in range(3)]
    assert list(rounds(shuffle=False)) == [[0, 1, 2]] * 3
    for stream in ({"endless": True}, {"epoch_size": 20}):
        assert flat(rounds(**stream)) == gs.Permutation(40, 1)[:9].tolist()


def test_running_out_of_memory_at_each_smaller_batch_size_loses_no_place():
    sampler = gs.RandomSampler(400, seed=1)
    sampler.seek(100)
    for size in (32, 16, 8):
        assert flat(itertools.islice(gs.BatchSampler(sampler, size), 2))[0] == gs.Permutation(400, 1)[100]
