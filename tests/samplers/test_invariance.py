"""Nothing but the seed, the epoch and the order's own arguments changes the global sequence."""

import itertools

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from gpusample.orders.weights import powers
from gpusample_kernels import cpu
from support import SAMPLERS, interleave

hypothesis = pytest.importorskip("hypothesis")
given, settings, st = hypothesis.given, hypothesis.settings, pytest.importorskip("hypothesis.strategies")

SEEDS = st.integers(0, 2**64 - 1)
EPOCHS = st.integers(0, 2**40)
WEIGHT_LISTS = st.lists(st.floats(0, 1e308) | st.floats(0, 4) | st.sampled_from([0, 1]), min_size=1, max_size=60)


@settings(max_examples=200)
@given(
    st.sampled_from(sorted(SAMPLERS)),
    SEEDS,
    EPOCHS,
    st.integers(1, 9),
    st.integers(1, 70),
    st.integers(1, 20),
    st.data(),
)
def test_world_block_and_batch_sizes_and_a_resume_change_nothing(kind, seed, epoch, world, block, batch, data):
    def make(**common):
        sampler = SAMPLERS[kind](seed=seed, epoch_size=101, **common)
        sampler.set_epoch(epoch)
        return sampler

    position, parts = data.draw(st.integers(0, 101)), []
    for rank in range(world):
        sampler = make(rank=rank, num_replicas=world, pad=False, block_size=block)
        sampler.seek(position)
        parts.append(list(itertools.chain.from_iterable(gs.BatchSampler(sampler, batch))))
    assert interleave(parts) == make().indices().tolist()[position:]


def some_block(data, n):
    start, step = data.draw(st.integers(0, n - 1)), data.draw(st.integers(-n, n).filter(bool))
    return range(start, n if step > 0 else -1, step)[:70]


@settings(max_examples=25)
@given(st.integers(1, 62).flatmap(lambda bits: st.integers(2 ** (bits - 1), 2**bits)), SEEDS, EPOCHS, st.data())
def test_any_block_on_any_backend_and_dtype_is_the_formats(device, n, seed, epoch, data):
    positions = some_block(data, n)
    dtype = data.draw(st.sampled_from([torch.int64, torch.int32] if n <= 2**31 else [torch.int64]))
    block = gs.Permutation(n, seed, epoch=epoch).block(positions.start, len(positions), positions.step, dtype=dtype)
    assert block.tolist() == [reference.permutation(n, seed, epoch, position) for position in positions]


@settings(max_examples=25)
@given(WEIGHT_LISTS.filter(any), SEEDS, st.booleans())
def test_any_weights_on_any_backend_draw_as_the_format_says(device, weights, seed, replacement):
    count, index = sum(map(bool, weights)), (reference.alias if replacement else reference.race)(seed, weights)
    drawn = gs.multinomial(weights, count, replacement, seed=seed, dtype=torch.int32)
    assert drawn.tolist() == [index(0, position) for position in range(count)]


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(4, 2**50), st.floats(1e-30, 1e3)), min_size=1, max_size=9), SEEDS, st.data())
def test_any_mixture_on_any_backend_is_the_formats(device, sources, seed, data):
    sizes, weights = map(list, zip(*sources, strict=True))
    length = data.draw(st.integers(1, 2**61))
    sampler, position = gs.MixtureSampler(sizes, weights, num_samples=length, seed=seed), length // 3
    expected = reference.mixture(seed, sizes, weights, length)
    assert sampler.indices(position, 1).item() == expected(0, position)


@given(st.lists(st.integers(1, 2**62), min_size=1, max_size=9), st.floats(-8, 8))
def test_powers_are_accurate_without_a_maths_library(values, exponent):
    exact = np.array(values, dtype=float) ** exponent
    assert np.allclose(powers(values, exponent), exact / exact.max(), rtol=1e-14, atol=0)


def test_powers_have_the_same_bits_on_every_platform():
    assert [x.hex() for x in powers([3, 10**12, 77], 0.7).tolist()] == [
        "0x1.2724ff60224f6p-27",
        "0x1.0000000000000p+0",
        "0x1.65afeab6791dfp-24",
    ]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(30, 2**50), st.floats(1e-30, 1e3) | st.integers(1, 4)), min_size=1, max_size=40),
    st.data(),
)
def test_a_mixtures_long_runs_are_what_its_single_positions_are(sources, data):
    """The CPU deals a run down the tree at once."""
    sizes, weights = map(list, zip(*sources, strict=True))
    length, start = data.draw(st.integers(4096, 50_000) | st.just(2**61)), data.draw(st.integers(0, 2**60))
    stages = {start + 3000: weights[::-1], start + 40_000: [1] + [0] * (len(sizes) - 1)}
    sampler = gs.MixtureSampler(
        [gs.SequentialSampler(sizes[0]), *sizes[1:]], weights, num_samples=length, stages=stages, seed=1, endless=True
    )
    singly = sampler._mixture.at(cpu, start + torch.arange(45_000), sampler.seed, 0)
    assert sampler.indices(start, 45_000).equal(singly)
