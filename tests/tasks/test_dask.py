"""Plans of Dask collections, run on a cluster of this process."""

import threading
import time

import msgspec
import numpy as np
import pytest

import tensorlogic as tl
from tensorlogic.tasks.task_stream import task_times_ns

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
db = pytest.importorskip("dask.bag")


def start(workers, threads):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    return distributed.LocalCluster(
        n_workers=workers, threads_per_worker=threads, processes=False, protocol="tcp", **options
    )


@pytest.fixture(scope="module")
def client():
    with start(3, 2) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def product():
    x = da.random.default_rng(0).random((120, 120), chunks=40)
    return (x @ x.T).sum(axis=0)


def naps(count, seconds):
    def nap(value):
        time.sleep(seconds)
        return value + 1

    return dask.delayed(sum)([dask.delayed(nap)(dask.delayed(nap)(i)) for i in range(count)])


def planned(collection, client, **options):
    graph = tl.load(collection, profile=tl.profile(collection, client=client))
    return tl.plan(graph, client, **options)


@pytest.mark.parametrize(
    "make",
    [product, lambda: naps(5, 0), lambda: db.from_sequence(range(50), npartitions=5).map(abs)],
)
def test_the_result_is_that_of_compute(client, make):
    collection = make()
    result = tl.run(planned(collection, client), client=client)
    np.testing.assert_equal(result, collection.compute(scheduler="sync"))


def test_a_profile_has_each_task_s_time_and_size(client, tmp_path):
    block = dask.delayed(lambda: time.sleep(0.2) or np.ones(1000))()
    total = dask.delayed(np.sum)(block)
    tl.profile(total, client=client).save(tmp_path / "profile.json")
    graph = tl.load(total, profile=tmp_path / "profile.json")
    assert graph.tensor(0).nbytes == 8000
    assert tl.analyze_timing(graph).cost[0] >= 0.19e9
    with pytest.raises(tl.FormatError, match="another computation"):
        tl.load(product(), profile=tmp_path / "profile.json")


def record(key, worker, start, stop):
    span = {"action": "compute", "start": start, "stop": stop}
    return {"key": key, "worker": worker, "thread": 1, "startstops": [span]}


def test_a_task_s_time_includes_dask_s_overhead_but_no_wait_for_another_worker():
    # Worker a starts its second and third tasks 0.25 s and 0.75 s late. Its last waits for b.
    spans = {"w": ("a", 0, 1), "x": ("a", 1.25, 3.25), "y": ("a", 4, 5), "far": ("b", 0, 6)}
    records = [record(key, *span) for key, span in (spans | {"z": ("a", 50, 51)}).items()]
    operands = {"w": [], "x": ["w"], "y": [], "far": [], "z": ["y", "far"]}
    seconds = {key: ns / 1e9 for key, ns in task_times_ns(records, operands).items()}
    assert seconds == {"w": 1.5, "x": 2.5, "y": 1.5, "far": 6.5, "z": 1.5}


@pytest.mark.parametrize(
    "later",
    [
        pytest.param([("z", "a", 60, 61)], id="a wait for work to steal"),
        pytest.param([("other", "a", 2.5, 4.25), ("z", "a", 4.5, 5.5)], id="another client's task"),
    ],
)
def test_other_gaps_between_tasks_are_no_overhead(later):
    records = [record(*span) for span in [("x", "a", 0, 1), ("y", "a", 1.25, 2.25), *later]]
    assert task_times_ns(records, dict.fromkeys("xyz", ())) == dict.fromkeys("xyz", 1.25e9)


def with_times(collection, client, time_ns, nbytes):
    """Its graph, as if a profile had seen these for each task."""
    seen = tl.profile(collection, client=client)
    graph = tl.load(collection)
    keys = [graph.node(at).name for at in range(graph.num_nodes)]
    changes = {"times_ns": {"worker": [*map(time_ns, keys)]}, "nbytes": [*map(nbytes, keys)]}
    return tl.load(collection, profile=msgspec.structs.replace(seen, **changes))


def test_a_gain_within_the_noise_is_not_worth_sending_blocks(client, tmp_path):
    # Two blocks, one with 2% more readers. Sending it would even the loads, and gain 1%.
    blocks = [dask.delayed(np.ones)(10, dask_key_name=f"block-{at}") for at in range(2)]
    reads = [dask.delayed(np.sum)(blocks[0]) for _ in range(102)]
    reads += [dask.delayed(np.sum)(blocks[1]) for _ in range(100)]
    total = dask.delayed(sum)(reads)
    graph = with_times(total, client, lambda _: 10**9, lambda key: 10**6 if "block" in key else 1)
    graph.save(tmp_path / "graph.json")
    link = {"between": ["cpu", "cpu"], "bandwidth": "1 GB/s"}
    machines = {"device": [{"preset": "core", "count": 2}], "link": [link]}
    plan = tl.plan(tl.load(tmp_path / "graph.json"), machines)
    assert plan.time_source == "measured"
    assert plan.transfer_bytes < 10**6
    assert plan.latency_ns == pytest.approx((1 + 102 + 1) * 10**9)


def test_each_task_runs_on_its_planned_worker(client):
    plan = planned(product(), client, strategy="round-robin")
    assert [spec.cores for spec in plan.cluster._hardware.devices] == [2, 2, 2]
    with distributed.get_task_stream(client) as stream:
        tl.run(plan, client=client)
    workers = sorted(client.nthreads())
    ran = {str(record["key"]): workers.index(record["worker"]) for record in stream.data}
    names = [plan.graph.node(at).name for at in range(plan.graph.num_nodes)]
    assert ran == dict(zip(names, plan.assignment.tolist(), strict=True))


def test_a_task_s_error_is_raised(client):
    failing = dask.delayed(divmod)(1, 0)
    with pytest.raises(ZeroDivisionError):
        tl.run(tl.plan(tl.load(failing), client), client=client)
    with pytest.raises(ZeroDivisionError):
        tl.profile(failing, client=client)


def test_the_run_finishes_when_a_worker_is_lost():
    with start(2, 1) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        plan = tl.plan(tl.load(naps(8, 0.1)), client, "round-robin")
        loss = threading.Timer(0.3, cluster.sync, [cluster.workers[1].close])
        loss.start()
        assert tl.run(plan, client=client) == sum(range(8)) + 16
        loss.join()
        with pytest.raises(tl.PlacementError, match="has left"):
            tl.run(plan, client=client)


def test_what_cannot_run_is_refused_before_anything_is_submitted(client):
    graph = tl.load(product())
    with distributed.get_task_stream(client) as stream:
        with pytest.raises(tl.GraphError, match="Dask collection"):
            tl.run(tl.plan(tl.Graph.from_edges([0], [1]), client), client=client)
        with pytest.raises(tl.GraphError, match="Dask collection"):
            tl.run(graph, client=client)
        with pytest.raises(tl.PlacementError, match="3 workers with 6 threads"):
            tl.run(tl.plan(graph, "2x2xcore"), client=client)
        with pytest.raises(tl.PlacementError, match="client=client"):
            tl.run(tl.plan(graph, client))
    assert not stream.data


@pytest.mark.parametrize("is_last", [True, False])
def test_a_result_that_is_held_already_is_not_profiled_as_free(client, is_last):
    block = dask.delayed(np.ones)(10)
    held = client.persist(block)
    client.gather(distributed.futures_of(held))
    with pytest.raises(tl.GraphError, match="already"):
        tl.profile(block if is_last else dask.delayed(np.sum)(block), client=client)


def test_annotations_are_refused_and_retries_go_around_the_run(client, tmp_path):
    def flaky():
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError
        return 7

    with dask.annotate(retries=1):
        annotated = dask.delayed(flaky)()
    with pytest.raises(tl.GraphError, match="annotated with retries"):
        tl.load(annotated)
    plan = tl.plan(tl.load(dask.delayed(flaky)()), client)
    with dask.annotate(retries=1):
        assert tl.run(plan, client=client) == 7


def test_data_on_the_cluster_is_not_left_out_of_a_plan(client):
    scattered = dask.delayed(np.sum)(client.scatter(np.ones(10)))
    persisted = client.persist(da.ones(8, chunks=4))
    for collection in (scattered, persisted, persisted.sum()):
        with pytest.raises(tl.GraphError, match="persist"):
            tl.load(collection)
