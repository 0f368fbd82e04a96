import numpy as np
import pytest
import torch

import gpusample as gs
import reference


@pytest.mark.parametrize("n", [0, 1, 2, 3, 12, 16, 17, 1023, 1024, 1025])
def test_randperm_is_the_formats_permutation(device, n):
    result = gs.randperm(n, seed=3, device=device)
    assert result.device == device
    assert result.tolist() == [reference.permutation(n, 3, 0, i) for i in range(n)]


def test_every_small_size_and_those_around_powers_of_two_give_a_bijection():
    for n in [*range(600), *(2**k + d for k in range(10, 22) for d in (-1, 0, 1))]:
        assert np.array_equal(np.sort(gs.randperm(n, seed=n).numpy()), np.arange(n)), n


@pytest.mark.parametrize("n", [1, 1000, 2**31, 2**31 + 1, 2**32 + 1, 10**12, 2**61 + 1, 2**62 - 1, 2**62])
def test_the_inverse_undoes_take(device, n):
    p = gs.Permutation(n, 5, epoch=2)
    positions = torch.tensor([[0, n - 1, n // 2], [n // 3, n // 7, (n - 1) // 2]], device=device).T
    indices = p.take(positions)
    assert indices.tolist() == [[reference.permutation(n, 5, 2, x) for x in row] for row in positions.tolist()]
    assert indices.device == device
    assert p.inverse(indices).equal(positions)


@pytest.mark.parametrize("start", [2**31 - 40, 2**32 - 40, 2**61])
@pytest.mark.parametrize("step", [1, -1, 7, 2**32 + 1, -(2**20)])
def test_blocks_cross_32_bit_boundaries(device, start, step):
    block = gs.Permutation(2**62 - 3, 1).block(start, 70, step, device=device)
    assert block.tolist() == [reference.permutation(2**62 - 3, 1, 0, start + i * step) for i in range(70)]


def test_tables_of_rounds_agree_with_computed_rounds_at_every_small_size():
    for n in range(1, 1026):
        p = gs.Permutation(n, n, epoch=3)
        assert p[::-1].equal(p.take(torch.arange(n).flip(0))), n


@pytest.mark.parametrize("n", [2**14 + 1, 10**6, 2**33 - 5, 2**33 + 5])
@pytest.mark.parametrize("step", [1, -1, 3, 8])
def test_a_long_block_that_looks_up_its_first_round_agrees_with_take(n, step):
    p, count = gs.Permutation(n, 2), min(2**17 + 77, n // abs(step))
    start = n - 1 if step < 0 else n - 1 - (count - 1) * step
    assert p.block(start, count, step).equal(p.take(start + step * torch.arange(count)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("view", [slice(1, 1101), slice(0, 2200, 2)])
def test_out_is_filled_and_nothing_beside_it(device, dtype, view):
    memory = torch.full((2203,), -1, dtype=dtype, device=device)
    out = memory[view]
    assert gs.randperm(1100, seed=1, out=out) is out
    assert out.tolist() == [reference.permutation(1100, 1, 0, i) for i in range(1100)]
    assert (memory == -1).sum() == 1103


def test_int32_reaches_the_largest_size_it_allows(device):
    p = gs.Permutation(2**31)
    position = p.inverse(torch.tensor(2**31 - 1)).item()
    assert p.block(position, 1, dtype=torch.int32, device=device).item() == 2**31 - 1


DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64, torch.complex128]
VIEWS = {
    "vector": lambda x: x[:, 0, 0],
    "rows": lambda x: x,
    "narrow rows": lambda x: x[:, 1, :3],
    "transposed": lambda x: x.permute(1, 2, 0),
    "strided columns": lambda x: x[:, :, ::2],
    "expanded": lambda x: x[:1].expand(9, -1, -1),
    "no columns": lambda x: x[:, :0],
}


def order(count, seed):
    return [reference.permutation(count, seed, 0, i) for i in range(count)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_shuffle_slice_moves_any_dtype(device, dtype):
    tensor = (torch.arange(120, device=device).view(40, 3) % 7).to(dtype)
    assert gs.shuffle_slice(tensor, 1, 2, seed=4).equal(tensor[1::2][order(20, 4)])


@pytest.mark.parametrize("view", VIEWS)
def test_shuffle_slice_reads_any_layout(device, view):
    tensor = VIEWS[view](torch.arange(41 * 9 * 70, device=device, dtype=torch.float32).view(41, 9, 70))
    expected = tensor[2::3][order(len(tensor[2::3]), 4)]
    assert gs.shuffle_slice(tensor, 2, 3, seed=4).equal(expected)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("dtype", "width"), [(torch.int32, 1), (torch.int64, 1), (torch.int16, 3)])
def test_a_large_slice_is_scattered_to_where_it_would_be_gathered(monkeypatch, threads, dtype, width):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    tensor = torch.arange(1_200_003 * width).view(-1, width).to(dtype)
    assert gs.shuffle_slice(tensor, 1, 2, seed=4).equal(tensor[1::2][gs.randperm(600_001, seed=4)])


def test_a_large_result_can_grow():
    for result in (gs.randperm(2**22, seed=1), gs.shuffle_slice(torch.arange(2.0**22), seed=1)):
        before = result.clone()
        assert result.resize_(2**22 + 1)[:-1].equal(before)


def test_shuffle_slice_handles_many_rows_lazy_conjugates_and_gradients():
    rows = torch.arange(600_000)
    assert gs.shuffle_slice(rows, seed=1).equal(gs.randperm(600_000, seed=1))
    conjugate = torch.complex(torch.ones(9), torch.arange(9.0)).conj()
    assert gs.shuffle_slice(conjugate, seed=1).equal(conjugate[order(9, 1)])
    leaf = torch.ones(6, requires_grad=True)
    gs.shuffle_slice(leaf, 1, 2, seed=0).sum().backward()
    assert leaf.grad.tolist() == [0, 1, 0, 1, 0, 1]
    for dtype in (torch.int64, torch.uint16):
        assert gs.shuffle_slice(rows.to(dtype), 10**7, seed=0).shape == (0,)
