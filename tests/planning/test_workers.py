"""The workers runtime, beside an independent replay of a switched network."""

import json

import network
import numpy as np
import pytest

import tensorlogic as tl

GIB = 2**30


def machines(count, bandwidth="1 GB/s", latency="0 ns", bus=None, **device):
    link = {"between": ["cpu", "cpu"], "bandwidth": bandwidth, "latency": latency}
    return {
        "device": [{"preset": "cpu", "count": count, "memory": "unlimited"} | device],
        "link": [link | ({} if bus is None else {"bus": bus})],
    }


def random_graph(rng, nodes):
    src, dst = np.nonzero(np.triu(rng.random((nodes, nodes)) < 4 / nodes, 1))
    return src, dst, rng.integers(10**4, 10**6, nodes), rng.integers(10**4, 10**6, nodes)


def graph_of(src, dst, cost, nbytes):
    return tl.Graph.from_edges(src, dst, cost=cost, nbytes=nbytes)


def cholesky(tiles):
    """Its edges, costs and sizes, and the tile that each task writes."""
    tasks = []
    for k in range(tiles):
        tasks.append((1_200_000, [(k, k)]))
        for i in range(k + 1, tiles):
            tasks.append((2_600_000, [(i, k), (k, k)]))
            tasks += [(4_500_000, [(i, j), (i, k), (j, k)]) for j in range(k + 1, i + 1)]
    writer, edges = {}, set()
    for task, (_, touched) in enumerate(tasks):
        edges |= {(writer[tile], task) for tile in touched if tile in writer}
        writer[touched[0]] = task
    cost, written = np.array([t[0] for t in tasks]), np.array([t[1][0] for t in tasks])
    return (*np.array(sorted(edges)).T, cost, np.full(len(cost), 2**21)), written


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("strategy", ["latency", "round-robin", "min-transfer"])
def test_the_latency_is_that_of_the_replay(seed, strategy):
    rng = np.random.default_rng(seed)
    arrays, latency = random_graph(rng, rng.integers(10, 80)), int(rng.choice([0, 50_000]))
    devices = machines(int(rng.integers(2, 9)), latency=f"{latency} ns")
    plan = tl.plan(graph_of(*arrays), devices, strategy, effort=0.1)
    assert plan.runtime == "workers"
    real = network.replay(*arrays, plan.assignment, plan.order, 1, latency)
    assert plan.latency_ns == pytest.approx(real, rel=1e-4)


def test_many_machines_are_timed_within_a_few_percent():
    arrays = random_graph(np.random.default_rng(0), 400)
    plan = tl.plan(graph_of(*arrays), machines(24, "100 MB/s"), "round-robin", effort=0)
    real = network.replay(*arrays, plan.assignment, plan.order, 0.1)
    assert plan.latency_ns == pytest.approx(real, rel=0.05)


def test_the_default_runtime_follows_where_transfer_times_come_from():
    sized, timed = (tl.Graph.from_edges([0], [1], **{k: [8]}) for k in ("edge_bytes", "edge_cost"))
    jobs = [(sized, "2xT4"), (timed, "2xT4"), (sized, 2), (timed, "2x2xcore")]
    assert [tl.plan(*job).runtime for job in jobs] == ["workers", "dataflow", "dataflow", "workers"]


@pytest.mark.parametrize(
    ("edges", "bus", "latency"),
    [
        # Two sends leave one port, enter one port, cross on a full-duplex link, and share nothing.
        ([(0, 1), (0, 2)], None, 220),
        ([(0, 2), (1, 2)], None, 220),
        ([(0, 1), (1, 0)], None, 120),
        ([(0, 1), (2, 3)], None, 120),
        ([(0, 1), (2, 3)], 0, 220),
    ],
)
def test_two_transfers_share_what_they_have_in_common(edges, bus, latency):
    senders, receivers = zip(*edges, strict=True)
    cost = [10, 10 * (senders[0] != senders[1]), 10, 10 * (receivers[0] != receivers[1])]
    graph = tl.Graph.from_edges([0, 1], [2, 3], cost=cost, nbytes=[100, 100, 0, 0])
    assert tl.evaluate(graph, machines(4, bus=bus), senders + receivers).latency_ns == latency


def test_a_port_can_set_the_period():
    graph = tl.Graph.from_edges([0, 1], [2, 2], cost=[10, 10, 10], nbytes=[100, 100, 0])
    plan = tl.evaluate(graph, machines(3), [0, 1, 2], objective="throughput")
    assert plan.period_ns == 200
    assert "cpu:2, which receives for 200 ns" in " ".join(plan.summary().split())


def test_gathering_is_bounded_by_the_port():
    # Of eight results, four are made beside their reader while the other four arrive.
    graph = tl.Graph.from_edges(range(8), [8] * 8, cost=[100] * 8 + [0], nbytes=[100] * 9)
    plan = tl.plan(graph, machines(8))
    assert 400 <= plan.lower_bound <= plan.latency_ns == 500


def test_a_slow_network_gets_a_plan_as_good_as_the_block_cyclic_one():
    arrays, tiles = cholesky(20)
    graph, devices = graph_of(*arrays), machines(8, "1 Gb/s")
    cyclic = tiles[:, 0] % 2 * 4 + tiles[:, 1] % 4
    as_listed = network.replay(*arrays, cyclic, range(len(cyclic)), 0.125)
    ordered = tl.evaluate(graph, devices, cyclic)
    assert ordered.latency_ns < 0.8 * as_listed
    assert tl.plan(graph, devices).latency_ns <= 1.05 * ordered.latency_ns


def test_of_equally_fast_plans_the_one_that_sends_least_is_chosen():
    # Two chains side by side. Their middles could trade machines at no cost in time.
    graph = tl.Graph.from_edges([0, 1, 3, 4], [1, 2, 4, 5], cost=[10**6] * 6, nbytes=[1] * 6)
    plan = tl.plan(graph, machines(4))
    assert (plan.latency_ns, plan.transfer_bytes) == (3 * 10**6, 0)


def test_cores_run_side_by_side_and_share_a_copy():
    fan = tl.Graph.from_edges([0] * 8, range(1, 9), cost=[10] + [1000] * 8, nbytes=[50] + [0] * 8)
    plan = tl.plan(fan, machines(2, cores=4))
    assert (plan.latency_ns, plan.transfer_bytes) == (1060, 50)
    assert tl.plan(fan, machines(1, cores=3)).latency_ns == 3010


def test_the_trace_has_a_track_for_each_core_and_port(tmp_path):
    fan = tl.Graph.from_edges([0] * 4, range(1, 5), cost=[10] + [1000] * 4, nbytes=[50] + [0] * 4)
    tl.evaluate(fan, machines(2, cores=2), [0, 0, 0, 1, 1]).write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    cores = {"cpu:0", "cpu:0 core 1", "cpu:1", "cpu:1 core 1"}
    assert tracks == cores | {"cpu:0 port, out", "cpu:1 port, in"}


def test_machines_of_cores_are_named_saved_and_split_for_other_runtimes(tmp_path):
    cluster, graph = tl.Cluster("3x4xcore"), graph_of(*random_graph(np.random.default_rng(0), 30))
    cluster.save(tmp_path / "devices.toml")
    assert tl.Cluster(tmp_path / "devices.toml") == cluster
    plan = tl.plan(graph, cluster, effort=0.1)
    plan.save(tmp_path / "plan.json")
    assert np.array_equal(tl.Plan.load(tmp_path / "plan.json", graph).start_ns, plan.start_ns)
    by_core = tl.plan(graph, cluster, runtime="dataflow", effort=0)
    assert (len(plan.cluster.devices), len(by_core.cluster.devices)) == (3, 12)


def test_a_producer_waits_until_its_result_fits():
    # Each result takes 100 ns to arrive, and its machine has room for two.
    graph = tl.Graph.from_edges(range(4), range(4, 8), cost=[1] * 8, nbytes=[100] * 4 + [0] * 4)
    order, on = [0, 4, 1, 5, 2, 6, 3, 7], [0] * 4 + [1] * 4
    plan = tl.evaluate(graph, machines(2, memory=200), on, order=order)
    assert (plan.fits, plan.peak_bytes.tolist()) == (True, [200, 200])
    assert plan.start_ns[2] >= plan.finish_ns[4]


def workflow(tmp_path, count, **run):
    names = [f"align{at}" for at in range(count)]
    specification = {
        "tasks": [{"id": name, "inputFiles": ["db"]} for name in names],
        "files": [{"id": "db", "sizeInBytes": 5 * GIB}],
    }
    execution = {"tasks": [{"id": name, "runtimeInSeconds": 60} | run for name in names]}
    parts = {"specification": specification, "execution": execution}
    (tmp_path / "flow.json").write_text(json.dumps({"schemaVersion": "1.5", "workflow": parts}))
    tl.load(tmp_path / "flow.json").save(tmp_path / "graph.json")
    return tl.load(tmp_path / "graph.json")


@pytest.mark.parametrize(
    ("run", "minutes"), [({}, 1), ({"coreCount": 2}, 2), ({"memoryInBytes": 3 * GIB // 2}, 4)]
)
def test_a_workflow_s_tasks_take_cores_and_memory_and_its_files_do_not(tmp_path, run, minutes):
    plan = tl.plan(workflow(tmp_path, 4, **run), machines(1, cores=4, memory="2 GiB"))
    assert plan.latency_ns == minutes * 60 * 10**9
    assert plan.peak_bytes.tolist() == [run.get("memoryInBytes", 0)]


def test_a_task_that_no_machine_can_hold_is_refused(tmp_path):
    small = machines(2, cores=4, memory="2 GiB")
    with pytest.raises(tl.DoesNotFitError, match="needs 6"):
        tl.plan(workflow(tmp_path, 1, memoryInBytes=6 * GIB), small)
    with pytest.raises(tl.PlacementError, match="takes 8 cores"):
        tl.plan(workflow(tmp_path, 1, coreCount=8), small)


def test_a_pipeline_is_cut_where_the_ports_can_keep_up():
    # The even cut would send 1,000 bytes. One task further on it sends 10.
    chain = tl.Graph.from_edges(
        range(39), range(1, 40), cost=[10] * 40, nbytes=[1000] * 20 + [10] * 20
    )
    assert tl.plan(chain, machines(2), "throughput").period_ns == 210
