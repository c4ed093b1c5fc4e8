"""Exported PyTorch programs as graphs. No weight is read, so they may be on the meta device."""

import logging
from pathlib import Path

import torch
from torch.export import ExportedProgram

from tensorlogic._files import StrPath, accessing
from tensorlogic.errors import FormatError
from tensorlogic.graph import Graph
from tensorlogic.pytorch.importer.convert import Converter


def load_program(source: StrPath | ExportedProgram) -> Graph:
    if isinstance(source, ExportedProgram):
        return Converter(source).graph
    with accessing(source), Path(source).open("rb") as file:
        # A failure would be logged with a traceback, as well as raised.
        logger = logging.getLogger("torch.export")
        was_disabled, logger.disabled = logger.disabled, True
        try:
            program = torch.export.load(file)
        except Exception as error:
            # It raises whatever its archive, its schema or its pickles do.
            raise FormatError(
                f"'{source}' is not a file that this version of PyTorch can load. Write it with "
                "torch.export.save(torch.export.export(model, args), path)."
            ) from error
        finally:
            logger.disabled = was_disabled
    return Converter(program).graph
