"""The manifest: what a folder of stages holds, and how the stages connect."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tensorlogic import _files
from tensorlogic import _text as text
from tensorlogic._numbers import Amount
from tensorlogic.errors import FormatError

FORMAT, VERSION, FILE = "tensorlogic-stages", 1, "manifest.json"


class Port(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input of the model. What is not a tensor has no dtype, and an unknown rank no shape."""

    name: str
    dtype: str | None
    shape: list[int | str | None] | None
    # The value that the input was fixed to, if any. A batch may then leave the input out.
    value: Any = None


class Stage(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    device: str
    # Whether the device is one core of a processor.
    is_core: bool
    # The ONNX model, and then its external data if it has some.
    files: Annotated[list[str], msgspec.Meta(min_length=1)]
    inputs: list[str]
    outputs: list[str]
    nodes: Amount
    predicted_ns: Amount
    # The devices of the stage's data-parallel replicas, which take batches in turn with `device`.
    copies: list[str] = []

    @property
    def devices(self) -> list[str]:
        return [self.device, *self.copies]


class Split(msgspec.Struct, frozen=True, kw_only=True):
    """What `split` wrote. Each stage reads only the model's inputs and what earlier stages give."""

    format: str = FORMAT
    version: int = VERSION
    inputs: list[Port]
    outputs: list[str]
    stages: Annotated[list[Stage], msgspec.Meta(min_length=1)]
    period_ns: Amount
    # The outputs that matched the whole model's, those that did but for the rounding of `float16`
    # at a cut, and the nodes that kept others from comparison.
    verified: list[str]
    rounded: list[str]
    random_nodes: list[str]

    def __str__(self) -> str:
        rows = [("stage", "device", "nodes", "inputs", "outputs", "predicted")]
        for s in self.stages:
            counts = (f"{count:,}" for count in (s.nodes, len(s.inputs), len(s.outputs)))
            rows.append((s.name, text.some(s.devices), *counts, text.duration(s.predicted_ns)))  # type: ignore[arg-type]
        notes = []
        if self.verified:
            share = f"{len(self.verified)} of {text.plural(len(self.outputs), 'output')}"
            notes.append(f"Verified: {share} bit-identical to the whole model's.")
        if self.rounded:
            names = text.some([text.name(name) for name in self.rounded])
            notes.append(f"Within 1% but not identical, as float16 is rounded at a cut: {names}.")
        if self.random_nodes:
            names = text.some([text.name(name) for name in self.random_nodes])
            notes.append(f"Outputs that depend on random operators cannot be verified: {names}.")
        lines = text.paragraphs(notes or ["Not verified, as no inputs were given."])
        return text.sections(text.table(text.shortened(rows), "<<>>>>"), lines)

    def __repr__(self) -> str:
        return f"<Split into {text.plural(len(self.stages), 'stage')}>"


def read_manifest(folder: Path) -> Split:
    path = folder / FILE
    manifest = _files.decode_ours(_files.read_text(path), Split, FORMAT, VERSION, path)
    known = {port.name for port in manifest.inputs if port.value is None}
    for stage in manifest.stages:
        for name in stage.files:
            is_plain = Path(name).name == name and name.isprintable()
            if not is_plain or (folder / name).resolve().parent != folder.resolve():
                raise FormatError(f"'{path}' names '{name}', which is outside its folder.")
            if not (folder / name).is_file():
                raise FormatError(f"'{folder / name}' is missing. Copy the whole folder.")
        for name in (name for name in stage.inputs if name not in known):
            raise FormatError(f"In '{path}', {stage.name} reads '{name}', which nothing gives it.")
        known.update(stage.outputs)
    groups = {tuple(stage.devices) for stage in manifest.stages}
    if len({device for group in groups for device in group}) < sum(map(len, groups)):
        raise FormatError(f"In '{path}', the stages of one device must all have the same copies.")
    for name in (name for name in manifest.outputs if name not in known):
        raise FormatError(f"In '{path}', no stage gives the output '{name}'.")
    return manifest


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A hidden folder that takes the place of `folder` once it is complete."""
    with _files.accessing(folder, "write"):
        folder = folder.resolve()
        if folder.exists() and (found := {path.name for path in folder.iterdir()}):
            try:
                ours = {name for stage in read_manifest(folder).stages for name in stage.files}
            except FormatError:
                ours = None
            if ours is None or found - ours - {FILE}:
                raise FormatError(
                    f"'{folder}' holds more than an earlier split. Choose a new folder."
                )
        draft = _files.draft_beside(folder, "partial")
        old = draft.with_suffix(".old")
        draft.mkdir()
        try:
            yield draft
            if folder.exists():
                folder.rename(old)
            draft.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            for leftover in (draft, old):
                shutil.rmtree(leftover, ignore_errors=True)
