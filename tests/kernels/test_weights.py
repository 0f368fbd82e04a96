import itertools
import sys

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from gpusample_kernels import cpu, spec

RANDOM = np.random.default_rng(0)
AWKWARD = {
    "one": [3.0],
    "uniform": [0.1] * 1100,
    "random": RANDOM.random(1100).tolist(),
    "zipf": [1 / i for i in range(1, 1100)],
    "mostly zero": (RANDOM.random(1100) * (RANDOM.random(1100) < 0.02)).tolist(),
    "exact fits": [2, 0, 1, 1, 3, 0, 0, 1, -0.0, 2],
    "below the resolution": [1e-11] * 40 + [1, 1e-9, 1],
    "every scale": (2.0 ** RANDOM.integers(-1074, 1023, 300)).tolist(),
    "subnormal": [5e-324, 1.5e-323, 0, 1e-310],
}


def table_units(table):
    """Each item's exact probability, in units of 2^-32 / n."""
    table = table.cpu().numpy()
    units = table & spec.MASK32
    np.add.at(units, table >> 32, spec.BUCKET - units)
    return units


@pytest.mark.parametrize("name", AWKWARD)
def test_the_alias_table_is_the_formats(kernels, device, name):
    weights = torch.tensor(AWKWARD[name], dtype=torch.float64, device=device)
    summary, values = kernels.summarise(weights), [abs(float(w)) for w in AWKWARD[name]]
    positive = [reference.bits_of(w) for w in values if w]
    assert summary == (len(positive), min(positive), max(positive), reference.weights_hash(values))
    table, verdict = kernels.alias_table(weights)
    assert verdict
    assert [(entry & spec.MASK32, entry >> 32) for entry in table.tolist()] == reference.alias_table(values)
    assert table_units(table).tolist() == reference.units(values)


@pytest.mark.parametrize("name", AWKWARD)
def test_the_race_is_the_formats(device, name):
    values = [abs(float(w)) for w in AWKWARD[name]]
    count, index = sum(map(bool, values)), reference.race(9, values)
    drawn = gs.multinomial(torch.tensor(AWKWARD[name], dtype=torch.float64, device=device), count, seed=9)
    assert drawn.tolist() == [index(0, i) for i in range(count)]


@pytest.mark.parametrize("name", AWKWARD)
def test_draws_without_a_table_are_the_tables(kernels, device, name):
    weights = torch.tensor(AWKWARD[name], dtype=torch.float64)
    count = 3 * len(weights) if kernels is cpu else 64  # so the CPU meets nearly every bucket. Triton's are below
    expected = torch.empty(count, dtype=torch.int64)
    cpu.alias_draws(expected, cpu.alias_table(weights)[0], 5, spec.Span(3, 0, 1, count))
    drawn, verdict = kernels.few_draws(weights.to(device), count, 5, 3)
    assert verdict and drawn.tolist() == expected.tolist()


@pytest.mark.parametrize("name", AWKWARD)
def test_triton_finds_every_bucket_from_the_sums_of_groups(triton_device, name):
    from probe import table_from_groups

    weights = torch.tensor(AWKWARD[name], dtype=torch.float64)
    assert table_from_groups(weights.to(triton_device)).tolist() == cpu.alias_table(weights)[0].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("power", [0, 1, 40])
def test_draws_from_many_weights_on_the_cpu_are_the_tables(dtype, power):
    weights = torch.rand(70_001, dtype=dtype, generator=torch.Generator().manual_seed(power)) ** power
    weights[::7], weights[50_000] = 0, 1 + 1000 * power
    assert gs.multinomial(weights, 4000, True, seed=1).equal(gs.AliasTable(weights).sample(4000, seed=1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "count", "replacement"), [((700,), 3, True), ((700,), 3, False), ((2, 700), 3, False)]
)
def test_half_precision_gives_the_draws_of_its_values(device, dtype, shape, count, replacement):
    weights = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) ** 9).to(dtype)
    for values in (weights, weights * torch.finfo(dtype).tiny):  # the second are subnormal
        expected = gs.multinomial(values.to(device, torch.float64), count, replacement, seed=1)
        assert gs.multinomial(values.to(device), count, replacement, seed=1).equal(expected)


@pytest.mark.parametrize("name", ["random", "zipf", "mostly zero", "every scale"])
def test_a_few_winners_among_many_are_the_formats(device, name):
    values = AWKWARD[name] * 2
    drawn = gs.multinomial(torch.tensor(values, dtype=torch.float64, device=device), 4, seed=9, counter=2)
    assert drawn.tolist() == reference.read(reference.race(9, values), 4, 2, 0, 1, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [40, 2000])
def test_each_way_through_a_long_race_gives_the_cpus_winners(count):
    weights = torch.rand(2**16 + 5, generator=torch.Generator().manual_seed(0)) ** 9
    assert gs.multinomial(weights.cuda(), count, seed=1).tolist() == gs.multinomial(weights, count, seed=1).tolist()


def test_the_first_winners_do_not_depend_on_how_many_are_drawn(device):
    weights = torch.tensor(AWKWARD["random"] * 6, device=device)
    whole = gs.multinomial(weights, len(weights), seed=2)
    for count in (1, 20, 200):
        assert gs.multinomial(weights, count, seed=2).equal(whole[:count])


def test_a_race_recovers_when_its_sample_misleads_it(device):
    weights = torch.full((61 * 16 * 12,), 1e-9, device=device)
    weights.view(-1, 61 * 16)[:, :16] = 1  # what the CPU samples
    assert gs.multinomial(weights, 500, seed=1).equal(gs.multinomial(weights, len(weights), seed=1)[:500])


@pytest.mark.parametrize("kept_bits", [3, 14])
def test_keys_that_tie_in_their_leading_bits_are_ordered_by_the_rest(monkeypatch, kept_bits):
    module, weights = sys.modules[cpu.race.__module__], torch.tensor(AWKWARD["random"] * 5)
    expected, packing = gs.multinomial(weights, len(weights), seed=4, device="cpu"), module._packing
    monkeypatch.setattr(module, "_packing", lambda _, summary: packing(2 ** (62 - kept_bits), summary))
    for count in (30, len(weights)):
        assert gs.multinomial(weights, count, seed=4, device="cpu").equal(expected[:count])


def test_a_zero_weight_has_no_unit_in_the_table(kernels, device):
    weights = torch.tensor([0.0, 1.0], device=device)
    assert table_units(kernels.alias_table(weights)[0]).tolist() == [0, 2 * spec.BUCKET]


EXTREMES = list(itertools.product([0, 1, 2**63 - 1, 2**63, 2**64 - 1], [0, 2**32 - 1, 2**32, 2**64 - 1]))


def test_a_zero_weight_survives_the_extreme_random_words_on_the_cpu():
    import numba

    from gpusample_kernels.cpu._vectors import arange, element
    from gpusample_kernels.cpu.alias import bucket_of, choose

    @numba.njit("u8(u8, u8, u8)")
    def draw(address, bits, coin):
        zeros, two = arange(2) & 0, numba.uint64(2)
        return element(choose((address, two, numba.uint64(8)), bucket_of(zeros + bits, two), zeros + coin), 0)

    for weights in ([0.0, 1.0], [1.0, 0.0]):
        table = cpu.alias_table(torch.tensor(weights))[0]
        assert {draw(table.data_ptr(), bits, coin) for bits, coin in EXTREMES} == {weights.index(1)}


def test_a_zero_weight_survives_the_extreme_random_words_in_triton(triton_device):
    from probe import draw_with

    for weights in ([0.0, 1.0], [1.0, 0.0]):
        table = cpu.alias_table(torch.tensor(weights))[0].to(triton_device)
        assert {draw_with(table, bits, coin) for bits, coin in EXTREMES} == {weights.index(1)}


@pytest.mark.parametrize("shape", ["uniform", "zipf", "giant", "mostly zero"])
def test_the_table_is_within_2_to_the_minus_30_of_the_weights(shape):
    n = 10**7
    weights = {
        "uniform": lambda: np.full(n, 0.1),
        "zipf": lambda: 1 / np.arange(1, n + 1),
        "giant": lambda: np.concatenate([np.full(n, 1.9 * 2.0**-32 / n), [1.0]]),  # each loses nearly a unit
        "mostly zero": lambda: np.where(np.arange(n) % 1000 == 7, np.arange(n), 0.0),
    }[shape]()
    tensor = torch.from_numpy(weights)
    units = table_units(cpu.alias_table(tensor)[0])
    assert units.sum() == len(weights) * spec.BUCKET
    assert not units[weights == 0].any()
    assert np.abs(units / units.sum() - weights / weights.sum()).sum() / 2 < 2**-30
    assert shape != "uniform" or (units == spec.BUCKET).all()


def test_the_largest_table_fits_the_kernels_words():
    for count, total in [(2**31, 2**63), (2**31, 2**95 - 2**31), (1, 2**63), (1, 2**64 - 1)]:
        scale, shift = spec.scaling(count, total)
        assert 2**63 <= scale < 2**64
        assert 0 <= count * spec.BUCKET - (total * scale >> 64 + shift) <= 1


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), -1.0, -1e-45])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_first_bad_weight_is_named(device, dtype, bad):
    weights = torch.ones(1100, dtype=dtype, device=device)
    weights[3], weights[1050], weights[1099] = -0.0, bad, float("nan")
    with pytest.raises(ValueError, match=r"weights\[1050\]"):
        gs.WeightedRandomSampler(weights[:1099])
    for count, replacement in itertools.product((1, 500), (False, True)):
        with pytest.raises(ValueError, match=r"weights\[1050\]") as caught:
            gs.multinomial(weights, count, replacement)
        assert isinstance(caught.value, RuntimeError)  # as torch's is


def test_flushing_subnormals_changes_no_draw():
    weights = torch.tensor([1e-45, 3e-45, 0, 7e-42] * 9)
    expected = [gs.multinomial(weights, 20, replacement, seed=0) for replacement in (False, True)]
    torch.set_flush_denormal(True)
    try:
        flushed = [gs.multinomial(weights, 20, replacement, seed=0) for replacement in (False, True)]
    finally:
        torch.set_flush_denormal(False)
    assert torch.stack(flushed).equal(torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [1, 64, 65, 1200, 1300])
def test_the_cpus_short_cuts_for_few_winners_give_the_start_of_the_whole_race(count, dtype):
    generator = torch.Generator().manual_seed(0)
    even = torch.rand(20_001, generator=generator, dtype=dtype)
    for weights in (even, even * 1e-40, (even * 170 - 90).exp(), even * (torch.arange(20_001) % 9 == 0)):
        whole, good = cpu.race(weights, int(weights.count_nonzero()), 5, 3)
        assert good and cpu.race(weights, count, 5, 3)[0].equal(whole[:count])
    for bad in (-1.0, float("inf"), float("nan")):
        assert not cpu.race(torch.cat([even, even.new_tensor([bad])]), count, 5, 3)[1]
    assert not cpu.race(even * (torch.arange(20_001) < count - 1), count, 5, 3)[1]
