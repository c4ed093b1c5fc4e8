"""The subcommands."""

from typing import Any

import click
import msgspec

from tensorlogic import _core
from tensorlogic._job import Job
from tensorlogic.analysis import overview
from tensorlogic.cli import hub, options
from tensorlogic.cli.progress import showing_progress
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster
from tensorlogic.fusion import fused_job
from tensorlogic.importers import LoadOptions, load_with_devices
from tensorlogic.planning.options import Options
from tensorlogic.planning.result import Plan
from tensorlogic.planning.strategies import PlacementStrategy, search
from tensorlogic.report import analyses, hardware, spreadsheets


@click.command()
@options.model
@click.option("--device", metavar="SPEC", help="Time the nodes on one device, such as T4.")
@click.option("-o", "--output", metavar="FILE.csv", help="Write each node's starts and slack.")
@click.option("--json", "as_json", is_flag=True, help="Print every figure as JSON.")
@click.option("--report", metavar="FILE.html", help="Write a report that works offline.")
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
    graph = load_with_devices(model, loading)[0]
    if device is None and loading.profiles and graph._setting.measured:
        device = graph._setting.measured[0][0]
    result = overview.analyze(graph, device=device)
    if output is not None:
        spreadsheets.write_table(output, spreadsheets.timing_table(result._view()))
    if report is not None:
        result.write_report(report)
    click.echo(
        msgspec.json.encode(overview.figures(result))
        if as_json
        else analyses.describe(result._view())
    )


@click.command()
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
    show_default=True,
)
@click.option(
    "--runtime",
    type=click.Choice(_core.runtimes(), False),
    help="What will run it.  [default: stages for ONNX, eager for PyTorch, else workers, or "
    "dataflow if no link has a bandwidth]",
)
@click.option("--max-stages", type=click.IntRange(1), metavar="N", help="On all devices together.")
@click.option("--shard", is_flag=True, help="Let groups of devices divide each operation.")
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
@click.option("--seed", default=0, metavar="N", show_default=True)
@click.option("-o", "--output", metavar="PLAN.json", help="Save the plan, or as .csv its schedule.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan file, not the summary.")
@click.option("--report", metavar="FILE.html", help="Write a report that works offline.")
@click.option("--trace", metavar="FILE.json", help="Write a trace for Perfetto.")
@click.option(
    "--batch", type=click.IntRange(1), metavar="N", help="Sequences at once.  [default: 1]"
)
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
    """Place MODEL on devices: an .onnx or .pt2 file, hf://owner/repo/file, or a task graph such as
    a .csv, .dot or .json file.

    For owner/repo on the hub, or a folder with a config, say whether the model fits, how fast it
    generates, and how to load it. The last six options are for that.
    """
    click.get_current_context().meta["as_json"] = as_json
    for written, others in ((output, ()), (report, (output,)), (trace, (output, report))):
        options.protect(written, model, devices, *loading.profiles, *others)
    cluster = None if devices is None else Cluster(devices)
    given = {name: value for name, value in workload.items() if value is not None}
    if not hub.names_a_model(model):
        hub.refuse(set(workload), "is for a Transformers model, such as hf://owner/repo")
        graph, own_cluster, own = load_with_devices(model, loading)
    elif not (checkpoint := hub.read(model)).model_class.can_generate():
        graph, own_cluster, own = hub.forward_pass(checkpoint, given), None, None
    elif output is not None and spreadsheets.is_table(output):
        raise click.UsageError("A language model's plan has no table of tasks. Save it as .json.")
    else:
        given |= {"devices": cluster or "local", "runtime": runtime or "eager", "shard": shard}
        hub.answer(checkpoint, given, output, as_json, report)
        return
    constraints = Constraints(pins=pins, together=together + (own._groups if own else []))
    if report is not None or trace is not None:
        graph._require_directed()
    chosen = cluster or own_cluster or "local"
    job = Job(graph, chosen, constraints, runtime=runtime, max_stages=max_stages)
    with showing_progress() as progress:
        job = fused_job(job) if fuse else job
        steering = Options(not no_contiguous, imbalance, effort, seed, None, shard, replicate)
        result = search(job, strategy, steering, progress)
    if output is not None:
        _save(result, output)
    if report is not None:
        result.write_report(report)
    if trace is not None:
        result.write_trace(trace)
    if as_json:
        click.echo(result._encode(), nl=False)
    else:
        click.echo(result.summary())


def _save(result: Plan, path: str) -> None:
    if not spreadsheets.is_table(path):
        result.save(path)
        return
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
    """List the presets, or show how SPEC is understood."""
    click.echo(
        hardware.list_presets()
        if spec is None
        else hardware.describe_cluster(Cluster(spec)._hardware)
    )
