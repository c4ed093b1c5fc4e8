"""The subcommands."""

from typing import Any

import click
import msgspec

from tensorlogic import _core
from tensorlogic._files import write_whole
from tensorlogic._job import Job
from tensorlogic.analysis import overview
from tensorlogic.cli import hub, layout, options
from tensorlogic.cli.layout import Section
from tensorlogic.cli.progress import showing_progress
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster
from tensorlogic.fusion import fused_job
from tensorlogic.importers import LoadOptions, load_with_devices
from tensorlogic.planning.options import Options
from tensorlogic.planning.result import Plan
from tensorlogic.planning.strategies import PlacementStrategy, search
from tensorlogic.report import analyses, hardware, spreadsheets

_TASK_FILES = "Task graphs (.csv, .dot, .graphml, .json and others)"
_ONNX_FILES = "ONNX models (.onnx, or hf://owner/repo/file)"


@layout.command(
    "analyze",
    Section(_TASK_FILES, "time_unit fields", "$ tensorlogic analyze tasks.csv --time-unit min"),
    Section(
        _ONNX_FILES,
        "dims shapes profiles values",
        "$ tensorlogic analyze model.onnx --dim batch_size=8 --device T4",
    ),
    Section("Any of them, or a PyTorch .pt2 file", "device"),
)
@options.model
@click.option("--device", metavar="SPEC", help="Time the nodes on one device, such as T4.")
@click.option("-o", "--output", metavar="FILE.csv", help="Write each node's starts and slack.")
@click.option("--json", "as_json", is_flag=True, help="Print every figure as JSON.")
@options.report
def analyze(
    model: str,
    loading: LoadOptions,
    device: str | None,
    output: str | None,
    as_json: bool,
    report: str | None,
) -> None:
    """Show MODEL's size, critical path, parallelism and memory, with advice."""
    options.protect(output, model, device, *loading.profiles)
    options.protect(report, model, device, *loading.profiles, output)
    if output is not None and not spreadsheets.is_table(output):
        raise click.UsageError(f"'{output}' should end in .csv or .tsv. For JSON, use --json.")
    with showing_progress("Analyzing"):
        graph = load_with_devices(model, loading)[0]
        if device is None and loading.profiles and graph._setting.measured:
            device = graph._setting.measured[0][0]
        result = overview.analyze(graph, device=device)
    if output is not None:
        spreadsheets.write_table(output, spreadsheets.timing_table(result._view()))
    if report is not None:
        result.write_report(report)
    if as_json:
        click.echo(msgspec.json.encode(overview.figures(result)))
    else:
        layout.show(analyses.describe(result._view()))


@layout.command(
    "plan",
    Section("Any input", "devices runtime shard"),
    Section(
        "Language models (owner/repo on the hub, or a folder with a config)",
        "batch prompt generate dtype quantization cache_dtype",
        "$ tensorlogic plan Qwen/Qwen3-8B --devices 2xT4 --batch 4",
    ),
    Section(
        _TASK_FILES,
        "time_unit fields",
        "$ tensorlogic plan tasks.csv --devices 4 --time-unit min -o schedule.csv",
    ),
    Section(
        _ONNX_FILES,
        "dims shapes profiles values",
        "$ tensorlogic plan model.onnx --dim batch_size=8 --devices 2xT4 -o plan.json",
    ),
    Section(
        "The search, for task graphs, ONNX models and PyTorch .pt2 files",
        "strategy pins together max_stages replicate no_contiguous imbalance fuse effort seed",
        "$ tensorlogic plan model.pt2 --devices 2xT4+cpu --strategy throughput",
    ),
)
@options.model
@click.option(
    "--devices",
    metavar="SPEC",
    help="Presets (2xT4+cpu), a device file, bare devices (cpu:0,gpu:0) or a count of GPUs.  "
    "[default: a workload's own, else local]",
)
@click.option("--fuse", is_flag=True, help="Fuse what can be fused, and place the result.")
@click.option(
    "--strategy",
    type=click.Choice([strategy.value for strategy in PlacementStrategy], False),
    default="latency",
    metavar="S",
    help="What to optimize: latency, throughput or min-transfer. For baselines: single, "
    "round-robin or cost-based.  [default: latency]",
)
@click.option(
    "--runtime",
    type=click.Choice(_core.runtimes(), False),
    metavar="R",
    help="What will run it: eager (PyTorch, Transformers), compiled (vLLM), stages (ONNX Runtime), "
    "workers (Dask, Ray) or dataflow.  [default: the input's own]",
)
@click.option(
    "--max-stages",
    type=options.COUNT,
    metavar="N",
    help="The most stages, on all devices together.",
)
@click.option("--shard", is_flag=True, help="Allow tensor parallelism.")
@click.option("--replicate", is_flag=True, help="For throughput: let stages have copies.")
@click.option(
    "--pin",
    "pins",
    multiple=True,
    callback=options.pins,
    metavar="GLOB=DEVICE",
    help="Keep nodes, inputs or weights on a device, a type, or one of a list.",
)
@click.option(
    "--together",
    multiple=True,
    callback=options.groups,
    metavar="A,B",
    help="Keep these on one device.",
)
@click.option("--no-contiguous", is_flag=True, help="For throughput: let data revisit a device.")
@click.option(
    "--imbalance",
    default="0.03",
    callback=options.imbalance,
    metavar="X",
    show_default=True,
    help="For min-transfer: how far a device may exceed its share, or 'none'.",
)
@click.option("--effort", default=1.0, metavar="X", show_default=True, help="0 means no search.")
@click.option("--seed", default=0, metavar="N", show_default=True, help="Of the search.")
@click.option("-o", "--output", metavar="PLAN.json", help="Save the plan, or as .csv its schedule.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with all that the summary has.")
@options.report
@click.option("--trace", metavar="FILE.json", help="Write a trace for Perfetto.")
@click.option("--batch", type=options.COUNT, metavar="N", help="Sequences at once.  [default: 1]")
@hub.request_options
def plan(
    model: str,
    loading: LoadOptions,
    devices: str | None,
    fuse: bool,
    strategy: str,
    runtime: str | None,
    max_stages: int | None,
    shard: bool,
    replicate: bool,
    pins: list[tuple[int | str, list[str]]],
    together: list[list[int | str]],
    no_contiguous: bool,
    imbalance: float | None,
    effort: float,
    seed: int,
    output: str | None,
    as_json: bool,
    report: str | None,
    trace: str | None,
    **workload: Any,
) -> None:
    """Place MODEL on devices, and say how far that plan can be from the best.

    For a language model, say whether it fits, how fast it generates, and how to load it.
    """
    click.get_current_context().meta["as_json"] = as_json
    for written, others in ((output, ()), (report, (output,)), (trace, (output, report))):
        options.protect(written, model, devices, *loading.profiles, *others)
    cluster = None if devices is None else Cluster(devices)
    given = {name: value for name, value in workload.items() if value is not None}
    if not hub.names_a_model(model):
        hub.refuse(set(workload), "is for a Transformers model, such as hf://owner/repo")
        with showing_progress("Loading"):
            graph, own_cluster, own = load_with_devices(model, loading)
    elif not (checkpoint := hub.read(model)).model_class.can_generate():
        graph, own_cluster, own = hub.forward_pass(checkpoint, given), None, None
    elif output is not None and spreadsheets.is_table(output):
        raise click.UsageError("A language model's plan has no table of tasks. Save it as .json.")
    else:
        given |= {"devices": cluster or "local", "runtime": runtime or "eager", "shard": shard}
        hub.answer(checkpoint, given, options.Outputs(output, as_json, report))
        return
    constraints = Constraints(pins=pins, together=together + (own._groups if own else []))
    if report is not None or trace is not None:
        graph._require_directed()
    chosen = cluster or own_cluster or "local"
    job = Job(graph, chosen, constraints, runtime=runtime, max_stages=max_stages)
    with showing_progress("Planning") as progress:
        job = fused_job(job) if fuse else job
        steering = Options(not no_contiguous, imbalance, effort, seed, None, shard, replicate)
        result = search(job, strategy, steering, progress)
    is_table = output is not None and spreadsheets.is_table(output)
    encoded = result._encode(is_explained=True) if as_json or (output and not is_table) else b""
    if output is not None and is_table:
        _write_schedule(result, output)
    elif output is not None:
        write_whole(output, encoded)
    if report is not None:
        result.write_report(report)
    if trace is not None:
        result.write_trace(trace)
    if as_json:
        click.echo(encoded, nl=False)
    else:
        layout.show(result.summary())


def _write_schedule(result: Plan, path: str) -> None:
    job, native = result._job, result._native
    names = [*map(str, result.cluster.devices)]
    devices = [
        "+".join(names[at] for at in result._groups.get(first, [first]))
        for first in result.assignment.tolist()
    ]
    times = job.per_node(native.start_ns()), job.per_node(native.finish_ns())
    spreadsheets.write_table(path, spreadsheets.schedule_table(job.graph, devices, *times))


@click.command()
@click.argument("spec", required=False)
def devices(spec: str | None) -> None:
    """List the presets, or show how SPEC is understood.

    \b
    $ tensorlogic devices 2xT4+cpu
    """
    layout.show(
        hardware.list_presets()
        if spec is None
        else hardware.describe_cluster(Cluster(spec)._hardware)
    )
