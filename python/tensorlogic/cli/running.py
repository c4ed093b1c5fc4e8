"""The subcommands that run something on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from tensorlogic import _text as text
from tensorlogic._extras import needing
from tensorlogic._files import read_arrays
from tensorlogic.cli import layout, options
from tensorlogic.cli.progress import showing_progress
from tensorlogic.errors import RunError
from tensorlogic.onnx import profiling, serving, stages
from tensorlogic.onnx.inference.batches import write_batch
from tensorlogic.onnx.profiling import calibration
from tensorlogic.report.hardware import describe_cluster


@click.command()
@click.option("-o", "--output", required=True, metavar="FILE.toml", help="For plan --devices.")
@click.option(
    "--devices",
    default="local",
    show_default=True,
    metavar="SPEC",
    help="Or cpu, or cores, as in 2xcore.",
)
def calibrate(output: str, devices: str) -> None:
    """Time small kernels and copies on this machine, and save a device file.

    \b
    $ tensorlogic calibrate -o devices.toml
    """
    with showing_progress("Calibrating") as progress:
        cluster = calibration.measure(devices, progress)
    cluster.save(output)
    layout.show(describe_cluster(cluster._hardware))


@click.command()
@click.argument("model")
@click.option("--inputs", required=True, metavar="IN.npz", help="One real batch, by input name.")
@click.option(
    "-o", "--output", required=True, metavar="FILE", help="The profile, for plan --profile."
)
@click.option(
    "--device",
    metavar="D",
    help="core, cpu, gpu, gpu:N or a GPU's preset.  [default: core and cpu]",
)
@options.values
def profile(
    model: str, inputs: str, output: str, device: str | None, values: dict[str, Any]
) -> None:
    """Measure MODEL's shapes, memory and each node's time under ONNX Runtime.

    \b
    $ tensorlogic profile model.onnx --inputs in.npz -o profile.json
    """
    options.protect(output, model, inputs)
    with showing_progress("Profiling"):
        result = profiling.profile(model, inputs, device=device, values=values)
    result.save(output)
    memory = {name: text.size(own.running) for name, own in (result.memory_bytes or {}).items()}
    rows = [
        (name, text.duration(sum(ns)), f"{result.noise[name]:.1%}", memory.get(name, ""))
        for name, ns in result.times_ns.items()
    ]
    layout.show("\n".join(text.table([("device", "one batch", "noise", "memory"), *rows], "<>>>")))


@click.command()
@click.argument("model")
@click.option("--plan", required=True, metavar="PLAN.json", help="What plan -o saved.")
@click.option(
    "-o", "--output", required=True, metavar="DIR", help="A new folder, or an earlier split."
)
@click.option(
    "--inputs", metavar="IN.npz", help="Verify the stages against the whole model on this batch."
)
def split(model: str, plan: str, output: str, inputs: str | None) -> None:
    """Cut MODEL into ONNX stages, as the plan has them.

    \b
    $ tensorlogic split model.onnx --plan plan.json --inputs in.npz -o stages
    """
    with showing_progress("Splitting"):
        result = stages.split(model, plan, output, inputs=inputs)
    layout.show(result)


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--inputs", required=True, metavar="IN.npz", help="One batch, by input name.")
@click.option("-o", "--output", required=True, metavar="OUT.npz", help="The outputs, by name.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
@click.option("--rehearse", is_flag=True, help="Run every stage on the CPU.")
@click.option(
    "--repeat",
    type=options.COUNT,
    default=5,
    show_default=True,
    metavar="N",
    help="Runs of the batch, for the times.",
)
def run(
    folder: str, inputs: str, output: str, scheduler: str | None, rehearse: bool, repeat: int
) -> None:
    """Run the stages in DIR, and show measured times beside predicted ones.

    \b
    $ tensorlogic run stages --inputs in.npz -o out.npz
    """
    options.protect(output, inputs)
    batch = read_arrays(inputs)
    with (
        showing_progress("Running"),
        _client(scheduler) as client,
        serving.Pipeline.load(folder, client=client, rehearse=rehearse) as pipeline,
    ):
        for outputs in pipeline.map(batch for _ in range(repeat)):
            last = outputs
        write_batch(output, last)
    layout.show(pipeline.summary())


@contextmanager
def _client(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    with needing("dask"):
        from distributed import Client
    try:
        client = Client(address, timeout=10)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise RunError(f"Cannot reach a Dask scheduler at '{address}': {error}") from error
    with client:
        yield client
