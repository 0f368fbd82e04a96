import inspect

import pytest
import torch

import answers
import gpusample as gs
import reference
from gpusample.compute.trials import TRIALS
from gpusample_kernels import cpu

CASES = [pytest.param(f, c, id=f"{f}-{i}") for f, cases in answers.sections().items() for i, c in enumerate(cases)]


@pytest.mark.parametrize(("family", "case"), CASES)
def test_the_plain_python_format_gives_the_known_answer(family, case):
    assert case == case | reference.answer(family, case)


@pytest.mark.parametrize(("family", "case"), CASES)
def test_every_backend_gives_the_known_answer(kernels, device, family, case):
    indices = answers.COMPUTED_BY[family](answers.Trial(kernels, device, case))
    assert indices[:4] == case["first"]
    assert answers.fingerprint(indices) == case["fingerprint"]


ORDERS = ("permutation", "alias", "ranges", "race", "mixture", "chunks")
ORDER_CASES = [case for case in CASES if case.values[0] in ORDERS]


@pytest.mark.parametrize(("family", "case"), ORDER_CASES)
def test_an_order_gives_the_known_answer_at_any_positions(kernels, device, family, case, monkeypatch):
    compute = answers.COMPUTED_BY[family]
    whole = torch.tensor(compute(answers.Trial(cpu, torch.device("cpu"), case)))
    monkeypatch.setattr(answers, "_read", lambda trial, order: order)
    order = compute(answers.Trial(kernels, device, case))
    picks = torch.randint(len(whole), (75,), generator=torch.Generator().manual_seed(0))
    for some in (picks, picks[picks > len(whole) // 2]):
        positions = (case["start"] + case["step"] * some).to(device)
        assert order.at(kernels, positions, case["seed"], case["epoch"]).tolist() == whole[some].tolist()


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # from Random123's kat_vectors
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_matches_its_published_answers(kernels, device, counter, key, expected):
    from gpusample_kernels.spec import Span

    assert reference.philox_words(counter, key) == expected
    # One range of 2^62 items shows the top 62 bits of the kernel's last two words.
    out, table = torch.empty(1, dtype=torch.int64, device=device), torch.tensor([[0, 0, 2**62]], device=device)
    position, epoch = counter[0] | counter[1] << 32, counter[2] | counter[3] << 32
    if position < 2**64 - 1:  # a span's positions are below its length
        kernels.range_draws(out, table, key[0] | key[1] << 32, Span(epoch, position, 1, 2**64 - 1))
        assert out.item() == (expected[2] | expected[3] << 32) >> 2


def test_the_twins_have_the_same_signatures(kernels):
    for name in TRIALS.keys() - {"gatherer", "step_positions"}:
        assert inspect.signature(getattr(kernels, name)) == inspect.signature(getattr(cpu, name))


def test_the_public_names_reach_the_orders_of_the_format(device):
    weights, sizes, seed = [1, 0, 2.5, 0.125, 7], [20, 0, 30, 16, 10**6], 2**63 + 5
    pairs = [
        (gs.RandomSampler(50, num_samples=70, seed=seed), reference.sliced(seed, 70, 50, outer=50)),
        (gs.RandomSampler(10**12, True, 70, seed=seed), reference.ranges(seed, [10**12], [1])),
        (gs.WeightedRandomSampler(weights, 70, seed=seed), reference.alias(seed, weights)),
        (gs.WeightedRandomSampler(weights, replacement=False, seed=seed), reference.race(seed, weights)),
        (gs.WeightedRandomSampler.from_ranges(sizes, weights, 70, seed=seed), reference.ranges(seed, sizes, weights)),
        (gs.MixtureSampler(sizes, weights, num_samples=70, seed=seed), reference.mixture(seed, sizes, weights, 70)),
        (
            gs.ChunkSampler([9, 0, 30, 1, 16, 5], window=2, seed=seed),
            reference.chunks(seed, [9, 0, 30, 1, 16, 5], 2, 1),
        ),
    ]
    for sampler, index in pairs:
        sampler.set_epoch(3)
        assert list(sampler) == [index(3, position) for position in range(len(sampler))]
