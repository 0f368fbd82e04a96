"""In a CUDA graph, every public call replays rightly, or is refused by us and leaves the capture whole."""

import itertools

import pytest
import torch

import gpusample as gs
from stacks import bound_of
from support import NEED_THE_HOST, ON_GPU, SAMPLERS, no_sync

pytestmark = [*ON_GPU, pytest.mark.filterwarnings("error::RuntimeWarning")]

WEIGHTS = torch.rand(3, 600, generator=torch.Generator().manual_seed(0))
P = gs.Permutation(999, 1)

# Each takes weights, a table of their first row and a counter, all on one device.
CAPTURED = {
    "randperm": lambda w, table, t: gs.randperm(99, seed=1, counter=t, device=w.device),
    "a narrow dtype": lambda w, table, t: gs.randperm(99, seed=1, counter=t, device=w.device, dtype=torch.int16),
    "rows": lambda w, table, t: gs.randperm(99, rows=3, count=5, seed=1, counter=t, device=w.device),
    "sizes": lambda w, table, t: gs.randperm((w[0] * 9).long(), count=5, seed=1, counter=t),
    "few with replacement": lambda w, table, t: gs.multinomial(w[0], 9, True, seed=1, counter=t),
    "many with replacement": lambda w, table, t: gs.multinomial(w[0], 999, True, seed=1, counter=t),
    "few without": lambda w, table, t: gs.multinomial(w[0], 3, seed=1, counter=t),
    "many without": lambda w, table, t: gs.multinomial(w[0].half(), 300, seed=1, counter=t),
    "a matrix": lambda w, table, t: gs.multinomial(w, 3, seed=1, counter=t),
    "a table": lambda w, table, t: table.sample((3, 5), seed=1, counter=t),
    "ragged": lambda w, table, t: gs.multinomial(
        w[0], 3, starts=(at := (w[1, :4] * 99).long()), sizes=at, seed=1, counter=t
    ),
    "ragged with replacement": lambda w, table, t: gs.multinomial(
        w[0], 3, True, starts=(at := (w[1, :4] * 99).long()), sizes=at, seed=1, counter=at + t
    ),
    "exclusions": lambda w, table, t: table.sample((3, 5), exclude=(w[:, :200] * 599).long(), seed=1, counter=t),
    "a vector counter": lambda w, table, t: table.sample((3, 5), seed=1, counter=(w[:, 0] * 99).long() + t),
    "block": lambda w, table, t: P.block(5, 9, device=w.device) + t,
    "take": lambda w, table, t: P.take((w[0] * 99).long() + t),
    "inverse": lambda w, table, t: P.inverse((w[0] * 99).long() + t),
    "shuffle_slice": lambda w, table, t: gs.shuffle_slice(w, seed=1),
}


def inputs(device):
    return WEIGHTS.to(device, copy=True), gs.AliasTable(WEIGHTS[0], device=device), torch.tensor(0, device=device)


def capture(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    return graph, result


def compiled(call):
    return torch.compile(call, backend="aot_eager")


@pytest.mark.parametrize("name", CAPTURED)
@pytest.mark.parametrize("prepare", [lambda call: call, compiled], ids=["eager", "compiled"])
def test_a_replay_reads_the_counter_and_the_input_anew(name, prepare):
    on_gpu, on_cpu, call = inputs("cuda"), inputs("cpu"), prepare(CAPTURED[name])
    graph, result = capture(lambda: call(*on_gpu))
    for _ in range(2):
        for weights, _, counter in (on_gpu, on_cpu):
            weights.copy_(weights.flip(1))
            counter += 1
        graph.replay()
        assert result.tolist() == CAPTURED[name](*on_cpu).tolist()


def test_priorities_draw_anew_and_a_number_needs_no_memory_on_the_host():
    def step(sampler):
        slots = sampler.sample(9)[0]
        sampler.update(slots, 1.5)
        return slots

    on_gpu, on_cpu = (gs.PrioritySampler(50, seed=0, device=device) for device in ("cuda", "cpu"))
    for sampler in (on_gpu, on_cpu):
        sampler.update(range(50), range(50))
    graph, slots = capture(lambda: step(on_gpu))
    step(on_cpu)
    for _ in range(3):
        graph.replay()
        assert slots.tolist() == step(on_cpu).tolist()


@pytest.mark.parametrize("kind", [kind for kind in SAMPLERS if kind not in NEED_THE_HOST])
def test_a_graph_loads_the_batch_of_each_step_from_the_tensors_as_they_are(kind):
    def build(x):
        sampler = SAMPLERS[kind](seed=1, rank=2, num_replicas=4)
        return gs.TensorLoader({"x": (x := x[: bound_of(sampler)]), "y": x[:, 0]}, batch_size=4, sampler=sampler)

    def load():
        batch = loader.batch(step)
        step.add_(1)
        return batch

    loader, step = build(x := torch.arange(148.0, device="cuda").view(37, 4)), torch.tensor(0, device="cuda")
    graph, batch = capture(load)
    on_cpu = build(x.cpu())
    for expected in [one for _ in range(3) for one in on_cpu][1:]:
        x += 1
        with no_sync():
            graph.replay()
        assert (batch["x"] - int(step) + 1).tolist() == expected["x"].tolist() and batch["y"].equal(batch["x"][:, 0])


def refused(w):
    """The calls whose replay would be wrong, or that need the host."""
    table, priorities = gs.AliasTable(w[0]), gs.PrioritySampler(9, seed=0, device="cuda")
    batches, pinned = iter(gs.TensorLoader(w[0], batch_size=2, shuffle=True, seed=1)), torch.arange(9).pin_memory()
    blocks = iter(gs.BatchSampler(gs.RandomSampler(99, seed=1, device="cuda"), 4, output="tensor"))
    generator, state, number = torch.Generator("cuda"), priorities.state_dict(), torch.tensor(3, device="cuda")
    return {
        "no seed": lambda: gs.randperm(9, device="cuda"),
        "no seed, compiled": compiled(lambda: gs.randperm(9, device="cuda")),
        "no seed for weights": lambda: gs.multinomial(w, 1),
        "no seed for a table": lambda: table.sample(3),
        "no seed for a slice": lambda: gs.shuffle_slice(w),
        "a generator": lambda: gs.randperm(9, generator=generator),
        "a seed on the GPU": lambda: gs.multinomial(w, 1, seed=number),
        "a size on the GPU": lambda: gs.randperm(number, seed=1, device="cuda"),
        "a counter on the host": lambda: gs.randperm(9, seed=1, counter=torch.tensor(1)),
        "a pinned out": lambda: gs.randperm(9, seed=1, device="cuda", out=pinned),
        "pin_memory": lambda: gs.randperm(9, seed=1, device="cuda", pin_memory=True),
        "weights from the host": lambda: gs.multinomial([1, 2], 1, seed=1, device="cuda"),
        "draws for the host": lambda: gs.multinomial(w, 1, seed=1, device="cpu"),
        "sizes from the host": lambda: gs.randperm([1, 2], count=1, seed=1, device="cuda"),
        "a new table": lambda: gs.AliasTable(w[0]),
        "a new sampler": lambda: gs.WeightedRandomSampler(w[0], seed=1),
        "classes": lambda: gs.WeightedRandomSampler.balanced(w[0].round(), seed=1),
        "a loader's batch": lambda: next(batches),
        "a step that is an int": lambda: gs.TensorLoader(w, batch_size=1).batch(1),
        "a sampler's batch": lambda: next(blocks),
        "new priorities": lambda: gs.PrioritySampler(9, seed=0, device="cuda"),
        "an update from the host": lambda: priorities.update([1], [2.0]),
        "check": priorities.check,
        "a state": priorities.state_dict,
        "a load": lambda: priorities.load_state_dict(state),
    }


def test_a_call_that_cannot_be_replayed_is_refused_and_the_capture_goes_on():
    weights = WEIGHTS.cuda()
    for name, call in refused(weights).items():
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            with pytest.raises(RuntimeError, match="gpusample cannot be captured"):
                call()
                pytest.fail(name)
            doubled = 2 * weights
        graph.replay()
        assert doubled.equal(2 * weights), name


def test_work_on_the_host_goes_on_during_a_capture():
    weights, indices = WEIGHTS.cuda(), iter(gs.RandomSampler(2**20, seed=1, device="auto"))
    first = next(indices)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        weights += 1
        rest, unseeded = list(itertools.islice(indices, 10**5)), gs.randperm(9)
    assert [first, *rest] == gs.Permutation(2**20, 1)[: 10**5 + 1].tolist() and len(unseeded) == 9


def test_a_cuda_generator_moves_its_offset_and_gives_the_same_compiled():
    def call(generator):
        return gs.randperm(50, generator=generator)

    first, second = (torch.Generator("cuda").manual_seed(1) for _ in range(2))
    assert all(compiled(call)(first).equal(call(second)) for _ in range(2))
    assert first.get_offset() == second.get_offset() == 8


def test_a_copy_that_a_capture_forbids_marks_no_kernel_as_faulty(unchecked, monkeypatch):
    def forbidden(*_):
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture unless it is pinned")

    with monkeypatch.context() as patch:
        patch.setattr("gpusample.compute.trials.verify", forbidden)
        with pytest.warns(RuntimeWarning, match="must wait for the next call"):
            gs.randperm(9, seed=1, device="cuda")
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "triton")
    assert gs.randperm(9, seed=1, device="cuda").tolist() == list(gs.Permutation(9, 1))
