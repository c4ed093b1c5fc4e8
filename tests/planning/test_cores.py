"""Machines whose cores share memory, beside figures worked out by hand."""

import json

import pytest

import tensorlogic as tl


def machines(*specs):
    devices = [{"preset": "cpu", "cores": cores, "memory": memory} for cores, memory in specs]
    return {"device": devices, "link": [{"between": ["cpu", "cpu"], "bandwidth": "1 GB/s"}]}


def jobs(folder, count, **needs):
    tasks = [{"name": f"t{i}", "runtimeInSeconds": 60, **needs} for i in range(count)]
    (folder / "w.json").write_text(json.dumps({"workflow": {"tasks": tasks}}))
    return tl.load(folder / "w.json")


def test_replicas_use_all_their_cores():
    chain = tl.Graph.from_edges([0, 1, 2], [1, 2, 3], cost=[1] * 4, nbytes=[0] * 4, time_unit="ms")
    summary = " ".join(tl.plan(chain, "2x4xcore", "throughput").summary().split())
    assert "best single device 1.00 ms" in summary
    assert "whole replicas 500.00 us" in summary
    assert "Splitting does not pay" in summary


def test_tasks_go_where_more_of_them_fit_at_once(tmp_path):
    graph = jobs(tmp_path, 30, memoryInBytes=3 * 2**30)
    # One at a time on the first machine, and two on the second.
    assert tl.plan(graph, machines((16, "4 GiB"), (16, "7 GiB"))).latency_ns == 10 * 60e9


def test_a_task_wider_than_its_machine_is_named(tmp_path):
    with pytest.raises(tl.InvalidPlanError, match="'t0' takes 3 cores, but its machine has 2"):
        tl.evaluate(jobs(tmp_path, 1, coreCount=3), machines((2, "1 GiB"), (4, "1 GiB")), [0])


def test_a_pin_to_a_machine_is_not_taken_for_one_to_a_core():
    graph, pinned = tl.Graph.from_edges([0], [1]), tl.Constraints(pins={0: "cpu:1"})
    with pytest.raises(tl.PlacementError, match="a core or a machine"):
        tl.plan(graph, "2x4xcore", constraints=pinned, runtime="dataflow")
