import torch

import gpusample as gs
from support import interleave


def test_a_tensor_loader_gathers_the_same_rows_of_each_tensor(device):
    x, y = torch.arange(74.0, device=device).view(2, 37).T, torch.arange(37, device=device)
    loader = gs.TensorLoader(x, y, batch_size=8, shuffle=True, seed=1)
    batches = list(loader)
    order = gs.randperm(37, seed=1, device=device)
    assert [len(rows) for rows, _ in batches] == [8, 8, 8, 8, 5]
    assert torch.cat([rows for rows, _ in batches]).equal(x[order])
    assert torch.cat([labels for _, labels in batches]).equal(order)
    assert len(loader) == 5


def test_a_tensor_loader_shards():
    def part(rank):
        sampler = gs.RandomSampler(37, seed=1, rank=rank, num_replicas=3, pad=False)
        return torch.cat([batch for (batch,) in gs.TensorLoader(torch.arange(37), batch_size=5, sampler=sampler)])

    assert interleave([part(rank).tolist() for rank in range(3)]) == gs.randperm(37, seed=1).tolist()
