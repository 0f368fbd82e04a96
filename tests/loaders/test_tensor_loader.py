import pickle

import numpy as np
import pytest
import torch

import gpusample as gs
from stacks import bound_of
from support import NEED_THE_HOST, SAMPLERS, counted, interleave, no_sync, python, take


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


def awkward_tensors(device):
    """Of 37 rows each."""
    block = torch.randn(37, 6, 8, generator=torch.Generator().manual_seed(0)).to(device)
    wide = (block * 50).view(37, 48)
    strided = [wide[:, 1:], wide[:, ::2], wide[:, 4:20], wide[:, 3], wide.T.contiguous().T, block.transpose(1, 2)]
    strided += [
        block[:, :, :3],
        wide[:1].expand(37, 48),
        wide[:, :1].expand(37, 5),
        wide.view(-1)[: 36 + 8].unfold(0, 8, 1),
    ]
    kinds = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16]
    kinds += [torch.bfloat16, torch.float64, torch.complex64, torch.float8_e5m2]
    typed = [wide.to(kind) for kind in kinds] + [wide.view(torch.uint16), wide.view(torch.uint64)]
    odd = [wide[:, :0], block[:, :0], wide.cfloat().conj().imag, torch.ones(37, 700, device=device).cumsum(0)]
    return [block, *strided, *typed, *odd]


def bits(tensor):
    return tensor.shape, tensor.dtype, tensor.resolve_neg().cpu().flatten().clone().view(torch.uint8).tolist()


def test_tensors_of_every_layout_and_dtype_give_what_indexing_gives(device):
    tensors, order = awkward_tensors(device), gs.randperm(37, seed=1, device="cpu").split(16)
    for batch, rows in zip(gs.TensorLoader(*tensors, batch_size=16, shuffle=True, seed=1), order, strict=True):
        for found, tensor in zip(batch, tensors, strict=True):
            assert bits(found) == bits(torch.stack([tensor[row] for row in rows.tolist()]))


def test_a_tensor_that_needs_a_gradient_gets_it_even_from_the_middle_of_an_epoch(device):
    x, y = torch.zeros(6, 4, device=device, requires_grad=True), torch.zeros(6, device=device)
    for first, second in gs.TensorLoader(x, y, batch_size=2):
        (first.sum() + second.sum()).backward()
        y.requires_grad_()
    assert (x.grad.tolist(), y.grad.tolist()) == ([[1] * 4] * 6, [0, 0, 1, 1, 1, 1])


CHANGES = {
    "values": lambda x: x.mul_(-1),
    "memory": lambda x: x.set_(x.flip(0)),
    "strides": lambda x: x.t_(),
    "width": lambda x: x.resize_(8, 3),
    "dtype": lambda x: setattr(x, "data", x.double()),
    "more rows": lambda x: x.set_(torch.cat([-x, x])),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_changes_in_mid_epoch_is_read_as_it_then_is(device, change):
    x, order = torch.arange(64.0, device=device).view(8, 8).clone(), gs.randperm(8, seed=1, device=device)
    batches = iter(gs.TensorLoader(x, batch_size=4, shuffle=True, seed=1))
    assert bits(next(batches)[0]) == bits(x[order[:4]])
    CHANGES[change](x)
    assert bits(next(batches)[0]) == bits(x[order[4:]])


@pytest.mark.gpu
def test_rows_that_are_gone_are_an_error_and_not_a_read_out_of_bounds():
    batches = iter(gs.TensorLoader(x := torch.ones(8, device="cuda"), batch_size=4))
    next(batches)
    x.resize_(5)
    with pytest.raises(ValueError, match="now has 5 rows"):
        next(batches)


def test_tensors_that_are_assigned_are_read_by_the_next_loop():
    loader = gs.TensorLoader({"x": torch.zeros(2)}, batch_size=2)
    loader.tensors["x"] = torch.ones(2)
    assert next(iter(loader))["x"].tolist() == [1, 1]
    loader.tensors = (np.arange(2),)
    assert next(iter(loader))[0].tolist() == loader.batch(0)[0].tolist() == [0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "launches"), [(1, 1), (5, 1), (65, 2)])
def test_a_batch_is_one_launch_for_up_to_64_tensors(count, launches):
    tensors = [torch.arange(99, device="cuda") + i for i in range(count)]
    batches = iter(gs.TensorLoader(*tensors, batch_size=3))
    assert counted(lambda: next(batches)) == (launches, 0, 0)
    assert [rows.tolist() for rows in next(batches)] == [[6 + i, 7 + i, 8 + i] for i in range(count)]


@pytest.mark.gpu
def test_a_loader_can_be_copied_and_compiled_after_its_first_batch():
    loader = gs.TensorLoader(torch.arange(9, device="cuda"), batch_size=3)
    compiled = torch.compile(lambda: [2 * x for (x,) in loader] + [loader.batch(4)[0]], backend="aot_eager")
    assert torch.cat(compiled()).tolist() == [*range(0, 18, 2), 3, 4, 5]
    assert pickle.loads(pickle.dumps(loader)).batch(1)[0].tolist() == [3, 4, 5]


RUNS = {
    "padded": {"rank": 3, "num_replicas": 4},
    "uneven": {"rank": 3, "num_replicas": 4, "pad": False},
    "cut": {"rank": 1, "num_replicas": 4, "drop_last": True},
    "more ranks than samples": {"rank": 70, "num_replicas": 71},
    # A first block of the default size would be hundreds of epochs, which take Triton's interpreter too long.
    "endless": {"rank": 1, "num_replicas": 2, "endless": True, "block_size": 24},
    "epoch_size": {"rank": 1, "num_replicas": 2, "epoch_size": 21},
}


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("run", RUNS)
def test_the_batch_of_a_step_is_what_the_loops_get_and_moves_nothing(device, kind, run):
    for drop_last in (False, True):
        size, sampler = 1 if run.startswith("more") else 4, SAMPLERS[kind](seed=1, **RUNS[run])
        rows = torch.arange(bound_of(SAMPLERS[kind]()), device=device)
        loader = gs.TensorLoader(rows, batch_size=size, sampler=sampler, drop_last=drop_last)
        by_tensor, before = drop_last and kind not in NEED_THE_HOST, loader.state_dict()
        found = [loader.batch(torch.tensor(step, device=device) if by_tensor else step) for step in range(8)]
        assert loader.state_dict() == before
        expected = take((batch for _ in range(8) for batch in loader), 8)
        assert [x.tolist() for (x,) in found] == [x.tolist() for (x,) in expected]


def test_a_late_step_needs_no_earlier_one(device):
    loader = gs.TensorLoader(torch.arange(10, device=device), batch_size=3, shuffle=True, seed=1, drop_last=True)
    for step in (3 * 10**15 + 2, torch.tensor(3 * 10**15 + 2, device=device)):
        assert loader.batch(step)[0].tolist() == gs.Permutation(10, 1, epoch=10**15)[6:9].tolist()


def test_skipping_to_the_step_lets_a_reweight_go_on_as_in_a_loop():
    def run(by_steps):
        mixture = gs.MixtureSampler([4000, 4000], [3, 1], endless=True, seed=1)
        loader, seen = gs.TensorLoader(torch.arange(8000), batch_size=500, sampler=mixture), []
        batches = (loader.batch(torch.tensor(step)) for step in range(8)) if by_steps else iter(loader)
        seen += take(batches, 3)
        loader.skip(3 * by_steps)
        mixture.reweight([0, 1])
        return torch.cat([x for (x,) in seen + take(batches, 5)]).tolist()

    assert run(True) == run(False)


@pytest.mark.parametrize(
    ("step", "options", "error", "cause"),
    [
        (-1, {}, IndexError, "step must be at least 0"),
        (2**62, {}, IndexError, "step must be at most"),
        (1.0, {}, TypeError, "step must be an integer"),
        (torch.tensor([1]), {}, TypeError, "no dimensions"),
        (torch.tensor(1, dtype=torch.int32), {}, TypeError, "int64"),
        (torch.tensor(1, device="meta"), {}, ValueError, "put it with the tensors"),
        (torch.tensor(1), {}, ValueError, "drop_last=True"),
        (0, {"sampler": gs.RandomSampler(37, num_samples=3), "drop_last": True}, IndexError, "no batches"),
        *(
            (torch.tensor(1), {"sampler": SAMPLERS[kind](), "drop_last": True}, TypeError, "pass an int")
            for kind in NEED_THE_HOST
        ),
    ],
)
def test_a_bad_step_is_refused(step, options, error, cause):
    with pytest.raises(error, match=cause):
        gs.TensorLoader(torch.arange(bound_of(options["sampler"]) if options else 37), batch_size=4, **options).batch(
            step
        )


@pytest.mark.gpu
def test_a_step_on_the_gpu_is_three_launches_with_no_wait_and_a_negative_one_trips_an_assertion():
    loader, step = gs.TensorLoader(torch.ones(8, device="cuda"), batch_size=4, shuffle=True), torch.tensor(5).cuda()
    loader.batch(step)
    with no_sync():
        loader.batch(step)
    code = """import torch, gpusample
gpusample.TensorLoader(torch.ones(8).cuda(), batch_size=4).batch(torch.tensor(-1).cuda())[0].cpu()"""
    run = python("-c", code, check=False)
    assert run.returncode and "a step that is negative" in run.stdout + run.stderr
    assert counted(lambda: loader.batch(step)) == (3, 0, 0)
