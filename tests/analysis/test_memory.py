import random
import tracemalloc
from itertools import combinations, permutations

import numpy as np
import onnx_models
import pytest
from reference import Case

import tensorlogic as tl


def test_live_ranges_of_the_diamond(diamond):
    memory = tl.analyze_memory(diamond)
    assert memory.live_bytes.tolist() == [208, 272, 336, 336, 224]
    assert (memory.peak_bytes, memory.total_bytes, memory.activation_bytes) == (336, 416, 192)
    assert memory.first_step.tolist() == [0, 0, 0, 1, 2, 3, 4]
    assert memory.last_step.tolist() == [4, 4, 2, 3, 3, 4, 4]
    assert memory.peak_nodes().tolist() == [2, 3]
    assert [diamond.tensor(int(i)).name for i in memory.live_at_peak()] == ["b", "t", "u", "v", "a"]


def test_a_view_adds_nothing_and_keeps_its_base_alive():
    text = "g (float[2,5] x) => (y) { a = Relu(x)  v = Flatten(a)  b = Mul(x, w)  y = Add(v, b) }"
    memory = tl.analyze_memory(tl.load(onnx_models.parse(text, {"w": np.ones(5, "float32")})))
    assert (memory.live_bytes - 60).tolist() == [40, 40, 80, 120]
    assert (memory.weight_bytes, memory.input_bytes) == (20, 40)


@pytest.mark.parametrize(
    ("order", "message"),
    [([0, 1], "2 entries"), ([0, 1, 1, 3, 4], "twice"), ([1, 0, 2, 3, 4], "'u' before 't'")],
)
def test_a_bad_order_is_named(diamond, order, message):
    with pytest.raises(tl.TensorLogicError, match=message):
        tl.analyze_memory(diamond, order=order)


def test_an_unknown_size_is_not_counted_as_zero():
    g = tl.Graph()
    g.task("find", outputs=[None])
    for call in (tl.analyze_memory, tl.memory_order, lambda g: tl.plan(g, 1).arenas()):
        with pytest.raises(tl.ShapeError, match="'find'"):
            call(g)


def test_the_order_is_optimal_and_proved_on_small_graphs():
    improved = 0
    for seed in range(120):
        case = Case.random(seed, nodes=(5, 7))
        g, on = case.graph(), [0] * len(case.nodes)
        best = min(case.peaks(on, order)[0] for order in case.orders())
        memory = tl.analyze_memory(g, order=tl.memory_order(g))
        assert memory.peak_bytes == memory.lower_bound == best, seed
        improved += best < case.peaks(on, case.nodes)[0]
    assert improved > 20


def test_the_order_of_a_long_graph_is_mended_wherever_it_peaks():
    """In each block, running the two branches one after the other needs 12 bytes, not 21."""
    g = tl.Graph()
    x = g.task(outputs=[1]).outputs
    for _ in range(2000):
        wide = [g.task(inputs=x, outputs=[10]).outputs for _ in range(2)]
        x = g.task(inputs=[g.task(inputs=w, outputs=[1]).outputs[0] for w in wide], outputs=[1])
        x = x.outputs
    assert tl.analyze_memory(g, order=tl.memory_order(g)).peak_bytes == 12


def test_plans_use_that_order_when_nothing_else_fits():
    needed = 0
    for seed in range(40):
        case = Case.random(seed, nodes=(25, 25), devices=(2, 2), memory=False, constraints=False)
        g = case.graph()
        case.memory = [tl.analyze_memory(g, order=tl.memory_order(g)).peak_bytes] * 2
        needed += case.memory[0] < tl.analyze_memory(g).peak_bytes
        case.pins = dict.fromkeys(case.nodes, (0,))
        for strategy in ("single", "latency", "throughput"):
            assert case.plan(strategy).fits
    assert needed > 20


def test_the_predicted_peak_is_what_a_run_allocates():
    for seed in range(10):
        rng, g = random.Random(seed), tl.Graph()
        values = [g.input("x", (600, 600))]
        for _ in range(12):
            a, b, form = rng.choice(values[-3:]), rng.choice(values), rng.randrange(4)
            if form == 0:
                values.append(g.einsum(rng.choice(["ij,jk->ik", "ij,kj->ki"]), a, b))
            elif form == 1:
                values.append(g.binary("sub", a, g.reduce("max", b, [0])))
            else:
                values.append(g.unary("sigmoid", a) if form == 2 else g.binary("xor", a, b))
        g.output(values[-1])
        inputs = {"x": np.zeros((600, 600), "float32")}
        for form in (g, tl.fuse_all(g)[0]):
            tracemalloc.start()
            tl.run(form, inputs)
            allocated = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert allocated == pytest.approx(tl.analyze_memory(form).activation_bytes, rel=0.1)


def overlaps(buffers, offsets):
    placed = [(*buffer, offset) for buffer, offset in zip(buffers, offsets, strict=True)]
    return any(
        max(a[0], b[0]) < min(a[1], b[1]) and max(a[3], b[3]) < min(a[3] + a[2], b[3] + b[2])
        for a, b in combinations(placed, 2)
    )


def least_arena(buffers):
    """Some order of stacking gives the optimum."""

    def stacked(order):
        floor = [0] * 8
        for start, stop, size in order:
            floor[start:stop] = [max(floor[start:stop], default=0) + size] * (stop - start)
        return max(floor)

    return min(map(stacked, permutations(buffers)))


def test_small_arenas_are_optimal():
    for seed in range(60):
        rng = random.Random(seed)
        buffers = [
            (s := rng.randrange(5), s + rng.randint(0, 3), rng.randrange(9)) for _ in range(6)
        ]
        result = tl.allocate(*zip(*buffers, strict=True))
        assert not overlaps(buffers, result.offsets)
        assert result.arena_bytes == result.lower_bound == least_arena(buffers), seed


def test_a_live_peak_that_no_layout_reaches_is_proved_out_of_reach():
    buffers = [
        (0, 1, 2),
        (0, 2, 2),
        (1, 3, 1),
        (1, 4, 1),
        (2, 3, 1),
        (2, 4, 1),
        (3, 5, 2),
        (4, 5, 2),
    ]
    assert tl.allocate(*zip(*buffers, strict=True)).lower_bound == least_arena(buffers) == 5
    with pytest.raises(tl.DoesNotFitError, match="proved"):
        tl.allocate(*zip(*buffers, strict=True), capacity=4)


def test_a_rectangle_cut_into_pieces_is_put_back_together():
    for seed in range(10):
        rng, pieces = random.Random(seed), [(0, 1000, 1000)]
        while len(pieces) < 80:
            pieces.sort(key=lambda p: (p[1] - p[0]) * p[2])
            (start, stop, size), share = pieces.pop(), rng.uniform(0.2, 0.8)
            at, part = start + int(share * (stop - start)), int(share * size)
            across = [(start, stop, part), (start, stop, size - part)]
            pieces += rng.choice([across, [(start, at, size), (at, stop, size)]])
        result = tl.allocate(*zip(*pieces, strict=True), capacity=1000)
        assert result.arena_bytes == 1000
        assert not overlaps(pieces, result.offsets)


def test_offsets_are_aligned_and_the_last_buffer_needs_no_padding():
    result = tl.allocate([0, 0, 0], [1, 1, 1], [100, 64, 1], alignment=64, capacity=193)
    assert (result.offsets.tolist(), result.arena_bytes) == ([0, 128, 192], 193)
    assert tl.allocate([], [], []).arena_bytes == 0


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (([3], [2], [1]), {}, "Buffer 0 stops at 2, before it starts at 3"),
        (([0, 0], [2, 2], [5, 6]), {"capacity": 8}, "3 bytes over"),
        (([0], [1], [-1]), {}, "negative"),
        (([0], [1, 2], [1]), {}, "length"),
        (([0], [1], [1]), {"alignment": 0}, "alignment"),
    ],
)
def test_bad_buffers_are_named(columns, options, message):
    with pytest.raises(tl.TensorLogicError, match=message):
        tl.allocate(*columns, **options)


def test_a_plan_gives_each_device_an_arena():
    for seed in range(30):
        case = Case.random(seed, nodes=(10, 30), memory=False)
        case.resident = [0] * len(case.nodes)
        plan = case.plan("round-robin")
        for device, arena in enumerate(plan.arenas()):
            received = {tensor for tensor, to in case.transfers(plan.assignment) if to == device}
            assert set(arena.tensors) == received | set(np.flatnonzero(plan.assignment == device))
            assert plan.peak_bytes[device] <= arena.lower_bound == arena.arena_bytes


@pytest.mark.parametrize(("sizes", "least"), [([64, 1], 65), ([100, 65], 193), ([65, 64], 129)])
def test_the_buffer_that_wastes_most_padding_goes_on_top(sizes, least):
    for order in (sizes, sizes[::-1]):
        assert tl.allocate([0, 0], [1, 1], order, alignment=64).arena_bytes == least
        assert tl.allocate([0, 0], [1, 1], order, alignment=64, capacity=least).arena_bytes == least
