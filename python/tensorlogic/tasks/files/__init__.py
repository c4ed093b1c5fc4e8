"""Task graphs from the files that people keep them in. The suffix says which kind a file is."""

import gc
from collections.abc import Callable

from tensorlogic._files import StrPath, read_text
from tensorlogic.errors import FormatError, GraphError
from tensorlogic.graph import Graph
from tensorlogic.tasks.fields import Fields
from tensorlogic.tasks.files.dot import parse_dot
from tensorlogic.tasks.files.markup import parse_xml
from tensorlogic.tasks.files.numbered import parse_matrix_market, parse_metis, parse_stg
from tensorlogic.tasks.files.tables import parse_table

# It takes the file's text, the fields and the unit of time.
Parser = Callable[[str, Fields, str | None], Graph]

PARSERS: dict[str, Parser] = {
    ".csv": parse_table,
    ".tsv": parse_table,
    ".txt": parse_table,
    ".dot": parse_dot,
    ".gv": parse_dot,
    ".graphml": parse_xml,
    ".dax": parse_xml,
    ".xml": parse_xml,
    ".mtx": parse_matrix_market,
    ".stg": parse_stg,
    ".graph": parse_metis,
    ".metis": parse_metis,
}


def load_tasks(path: StrPath, parse: Parser, fields: Fields, time_unit: str | None) -> Graph:
    text = read_text(path)
    # A parser makes millions of objects that all stay alive, and the collector would go over them
    # again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return parse(text, fields, time_unit)
    except (FormatError, GraphError, OverflowError) as error:
        raise type(error)(f"'{path}': {error}") from None
    finally:
        if was_collecting:
            gc.enable()
