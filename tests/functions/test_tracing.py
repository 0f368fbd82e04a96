"""The functions under torch.compile, make_fx, fake tensors and torch.func."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import gpusample as gs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

BIG = 2**64 - 3
P = gs.Permutation(1000, BIG, epoch=2)
TABLE = gs.AliasTable(range(99))

CALLS = {
    "randperm": lambda x, seed: x[gs.randperm(x.shape[0], seed=seed)],
    "randperm out": lambda x, seed: gs.randperm(x.shape[0], seed=seed, out=torch.empty_like(x)),
    "multinomial": lambda x, seed: gs.multinomial(x + 1, x.shape[0] // 2, seed=seed, dtype=torch.int32),
    "with replacement": lambda x, seed: gs.multinomial(x, 40, True, seed=seed),
    "rows": lambda x, seed: gs.randperm(x.shape[0], rows=x.shape[0] // 9, count=7, seed=seed).flatten(),
    "matrix": lambda x, seed: gs.multinomial((x + 1).repeat(3, 1), 9, seed=seed).flatten(),
    "counter": lambda x, seed: gs.multinomial(x, 9, True, seed=seed, counter=x.long().sum(), non_blocking=True),
    "sizes": lambda x, seed: gs.randperm(x.long()[-3:], count=9, seed=seed, counter=x.shape[0]).flatten(),
    "table": lambda x, seed: TABLE.sample((2, x.shape[0]), seed=seed).flatten().to(x.device),
    "ragged": lambda x, seed: gs.multinomial(x, 5, starts=x[:3].long(), sizes=x[9:12].long(), seed=seed).flatten(),
    "a vector counter": lambda x, seed: gs.randperm(
        99, rows=3, seed=seed, counter=x[:3].long(), device=x.device
    ).flatten(),
    "exclude": lambda x, seed: (
        TABLE.sample((2, 9), exclude=x[:40].cpu().long().view(2, -1), seed=seed).flatten().to(x.device)
    ),
    "shuffle_slice": lambda x, seed: gs.shuffle_slice(x, 1, 2, seed=seed),
}
PERMUTATION = {
    "block": lambda x, seed: P.block(7, x.shape[0], 3),
    "take": lambda x, seed: P.inverse(P.take(x.long())[1:]),
}


@pytest.fixture(autouse=True)
def fresh(request):
    if not request.node.get_closest_marker("gpu"):  # those compile nothing, and a simulated device cannot be reset
        torch._dynamo.reset()


def x(n, device="cpu"):
    return torch.arange(float(n), device=device)


@pytest.mark.parametrize("name", CALLS | PERMUTATION)
def test_a_whole_graph_gives_the_eager_result_for_any_size_and_seed(name):
    call = (CALLS | PERMUTATION)[name]
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    for n, seed in [(50, 1), (51, 1), (52, 2), (53, 3), (54, BIG)]:
        assert compiled(x(n), seed).equal(call(x(n), seed))


TRACERS = {
    "compile": lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
    "make_fx": lambda f: make_fx(f)(x(50)),
    "symbolic": lambda f: make_fx(f, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x(20)),
    "jit": lambda f: torch.jit.trace(f, x(50), check_trace=False),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_an_unseeded_call_is_fresh_each_time_and_follows_the_global_seed(tracer, name):
    def twice(x):
        return CALLS[name](x, None), CALLS[name](x, None)

    traced = TRACERS[tracer](twice)
    traced(x(50))
    torch.manual_seed(0)
    found = [result.tolist() for _ in range(2) for result in traced(x(50))]
    torch.manual_seed(0)
    assert found == [result.tolist() for _ in range(2) for result in twice(x(50))]
    assert len(set(map(tuple, found))) == 4


def test_inductor_keeps_seeded_calls_and_never_folds_unseeded_ones():
    def call(x):
        return x[gs.randperm(x.shape[0], seed=1)] + 0, gs.randperm(x.shape[0]), gs.randperm(x.shape[0])

    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    runs = [compiled(x(50)) for _ in range(2)]
    assert runs[0][0].equal(gs.randperm(50, seed=1).float())
    assert len({tuple(order.tolist()) for run in runs for order in run[1:]}) == 4


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this torch has no such tag")
@pytest.mark.parametrize("name", CALLS)
def test_an_operator_that_waits_or_draws_a_seed_is_kept_out_of_cuda_graphs(name):
    def unsafe(seed):
        nodes = make_fx(lambda x: CALLS[name](x, seed))(x(50)).graph.nodes
        (ours,) = [node.target for node in nodes if getattr(node.target, "namespace", "") == "gpusample"]
        return torch.Tag.cudagraph_unsafe in ours.tags

    assert unsafe(None)
    assert unsafe(1) == (name in ("multinomial", "with replacement", "matrix", "sizes", "ragged"))


def test_a_generator_serves_outside_a_whole_graph():
    def call(generator):
        return gs.randperm(50, generator=generator) + 1

    first, second = (torch.Generator().manual_seed(1) for _ in range(2))
    compiled = torch.compile(call, backend="eager")
    assert all(compiled(first).equal(call(second)) for _ in range(2))


def test_fake_tensors_get_shapes_and_gradients_reach_the_shuffled_rows():
    with FakeTensorMode(allow_non_fake_inputs=True):
        sizes = [call(x(50), 1).shape[0] for call in (CALLS | PERMUTATION).values()]
        assert sizes == [50, 50, 25, 40, 35, 27, 9, 27, 100, 15, 297, 18, 25, 50, 49]
    gradient = torch.func.grad(lambda x: gs.shuffle_slice(x, seed=1)[:3].sum())(x(9))
    assert gradient.nonzero().flatten().tolist() == sorted(gs.randperm(9, seed=1)[:3].tolist())


def test_numpy_integers_and_tensors_serve_outside_a_whole_graph():
    def call(n):
        return torch.cat([gs.randperm(n, seed=n), gs.multinomial([1, 2], n, True, seed=n), P.block(n, n)])

    assert all(torch.compile(call, backend="eager")(n).equal(call(8)) for n in (np.int64(8), torch.tensor(8)))


def test_bad_arguments_are_still_named():
    with pytest.raises(ValueError, match=r"weights\[0\] is -1"):
        torch.compile(lambda x: gs.multinomial(x - 1, 2, seed=1), backend="eager", fullgraph=True)(x(5))


def test_a_samplers_indices_break_a_compiled_graph_and_refuse_to_be_recorded():
    compiled = torch.compile(lambda x, sampler: x[sampler.indices()], backend="eager")
    for n in (50, 51, 52):
        assert compiled(x(60), gs.RandomSampler(n, seed=n)).equal(gs.randperm(n, seed=n).float())
    for draw in (
        lambda x: x[gs.RandomSampler(9, seed=1).indices()],
        lambda x: next(iter(gs.TensorLoader(x, batch_size=2))),
    ):
        with pytest.raises(RuntimeError, match="cannot be traced"):
            make_fx(draw)(x(9))


def test_a_loop_over_a_loader_may_be_inside_a_compiled_function():
    def total(loader):
        return torch.cat([batch * 1 for (batch,) in loader])

    compiled = torch.compile(total, backend="eager")
    for n in (50, 51, 52):
        loader = gs.TensorLoader(x(n), batch_size=16, shuffle=True, seed=n)
        assert compiled(loader).equal(gs.randperm(n, seed=n).float())


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_trace_computes_on_the_gpu(name):
    traced = make_fx(lambda x: CALLS[name](x, 1))(x(50, "cuda"))
    assert traced(x(50, "cuda")).tolist() == CALLS[name](x(50), 1).tolist()


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="an older torch")
@pytest.mark.parametrize("changing", ["seed", "counter"])
def test_an_int_that_changes_keeps_the_call_out_of_cuda_graphs(changing):
    def backend(graph, _):
        (call,) = (node.target for node in graph.graph.nodes if "randperm" in str(node.target))
        unsafe.append(torch.Tag.cudagraph_unsafe in call.tags)
        return graph.forward

    unsafe = []
    draw = torch.compile(lambda t: gs.randperm(9, **{"seed": 7, changing: t}), backend=backend, fullgraph=True)
    assert len({tuple(draw(t).tolist()) for t in range(2, 7)}) == 5 and unsafe == [False, True]


def test_a_table_is_a_static_input_of_a_compiled_graph():
    from torch._dynamo.backends.common import aot_autograd

    def compiler(graph, inputs):
        static.extend(inputs[i].shape for i in torch._guards.TracingContext.get().fw_metadata.static_input_indices)
        return graph.forward

    static = []
    torch.compile(lambda t: TABLE.sample(5, seed=7, counter=t), backend=aot_autograd(fw_compiler=compiler))(
        torch.tensor(0)
    )
    assert static == [(99,)]
