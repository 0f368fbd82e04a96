import numpy as np
import pytest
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


@pytest.mark.parametrize("pad", [False, True])
def test_both_loaders_take_the_ranks(pad):
    def parts(rank):
        shared = {"batch_size": 5, "shuffle": True, "seed": 1, "rank": rank, "num_replicas": 3, "pad": pad}
        part = torch.cat([batch for (batch,) in gs.TensorLoader(torch.arange(37), **shared)])
        assert part.equal(torch.cat(list(gs.DataLoader(range(37), **shared))))
        return part.tolist()

    whole = gs.randperm(37, seed=1).tolist()
    assert interleave(map(parts, range(3))) == whole + whole[: 2 * pad]


def test_a_dict_gives_dicts_and_a_tensor_dataset_tuples(device):
    x, y = torch.arange(20, device=device).view(10, 2), torch.arange(10, device=device)
    rows, options = gs.randperm(10, seed=1, device=device)[:4], {"batch_size": 4, "shuffle": True, "seed": 1}
    batch = next(iter(gs.TensorLoader({"x": x, "y": y}, **options)))
    assert (type(batch), list(batch), batch["x"].equal(x[rows]), batch["y"].equal(rows)) == (dict, ["x", "y"], 1, 1)
    first, second = next(iter(gs.TensorLoader(torch.utils.data.TensorDataset(x, y), **options)))
    assert first.equal(x[rows]) and second.equal(rows)


@pytest.mark.filterwarnings("error")
def test_arrays_are_read_however_they_lie_in_memory(tmp_path):
    x = np.arange(30).reshape(10, 3)
    np.save(tmp_path / "x.npy", x)
    records = np.zeros(10, [("flag", "u1"), ("value", "f8")])
    records["value"] = x[:, 0]
    arrays = [x, x[::-1], x.astype(">f4"), np.asfortranarray(x), np.load(tmp_path / "x.npy", "r"), records["value"]]
    arrays += [x.astype(kind) for kind in ("?", "u2", "u4", "u8", "f2")] + [x[:, 0].astype("u2")]
    (batch,) = gs.TensorLoader(*arrays, batch_size=10, shuffle=True, seed=1)
    assert [rows.tolist() for rows in batch] == [array[gs.randperm(10, seed=1)].tolist() for array in arrays]


def test_a_tensor_dataset_with_a_transform_is_refused():
    class Doubled(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    with pytest.raises(TypeError, match="Doubled overrides __getitem__"):
        gs.TensorLoader(Doubled(torch.ones(3)), batch_size=1)


@pytest.mark.parametrize(
    "view", [lambda: np.zeros(4)[::-1], lambda: np.zeros(4, ">u2"), lambda: np.zeros(4, "i1,f8")["f1"]]
)
def test_an_array_that_torch_cannot_view_is_followed_like_any_other(view):
    loader = gs.TensorLoader(plain := np.zeros(4), odd := view(), batch_size=4, shuffle=True, seed=1)
    plain[:] = odd[:] = range(4)
    assert [rows.tolist() for rows in next(iter(loader))] == [list(gs.Permutation(4, 1))] * 2
