"""GraphML, and the DAX workflows of Pegasus."""

from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError
from xml.parsers import expat

import msgspec

from tensorlogic._extras import needing
from tensorlogic.errors import FormatError
from tensorlogic.graph import Graph
from tensorlogic.tasks import workflow
from tensorlogic.tasks.fields import Fields
from tensorlogic.tasks.files.building import build, edge_ends, positions_of, unknown_task
from tensorlogic.tasks.libraries import from_networkx

MOST_DEPTH = 100


class _Element(NamedTuple):
    tag: str
    attributes: dict[str, str]
    line: int
    children: list["_Element"]
    text: list[str]

    def __call__(self, *names: str) -> str:
        """The first of these attributes that it has."""
        for name in (name for name in names if name in self.attributes):
            return self.attributes[name].strip()
        raise FormatError(f"The <{self.tag}> on line {self.line} has no '{names[0]}'. Add it.")

    def all(self, *tags: str) -> list["_Element"]:
        return [child for child in self.children if child.tag in tags]


def parse_xml(text: str, fields: Fields, time_unit: str | None) -> Graph:
    root = _parsed(text)
    if root.tag == "graphml":
        return _from_graphml(text, root, fields, time_unit)
    if root.tag != "adag":
        raise FormatError(
            f"Its root is <{root.tag}>. Only GraphML and Pegasus DAX are read as XML."
        )
    if time_unit not in (None, "s"):
        raise FormatError("DAX gives its times in seconds. Leave time_unit out.")
    return _from_dax(root, fields)


def _parsed(text: str) -> _Element:
    """Entities and deep nesting are refused as they are met, before any other parser sees them."""
    parser, path = expat.ParserCreate(), [_Element("", {}, 0, [], [])]

    def start(tag: str, attributes: dict[str, str]) -> None:
        if len(path) > MOST_DEPTH:
            raise FormatError(f"Line {parser.CurrentLineNumber} is nested over {MOST_DEPTH} deep.")
        element = _Element(tag.rpartition(":")[2], attributes, parser.CurrentLineNumber, [], [])
        path[-1].children.append(element)
        path.append(element)

    def refuse_entity(name: str, *_: object) -> None:
        raise FormatError(f"It declares the XML entity '{name}'. Write out its text instead.")

    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: path.pop()
    parser.CharacterDataHandler = lambda data: path[-1].text.append(data)
    parser.EntityDeclHandler, parser.buffer_text = refuse_entity, True
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise FormatError(f"This is not valid XML: {error}.") from None
    return path[0].children[0]


def _from_graphml(text: str, root: _Element, fields: Fields, time_unit: str | None) -> Graph:
    with needing("networkx"):
        import networkx

    graphs = root.all("graph")
    if len(graphs) != 1 or any(node.all("graph") for node in graphs[0].all("node")):
        raise FormatError("It must hold just one graph, with no others nested in its nodes.")
    nodes, edges = graphs[0].all("node"), graphs[0].all("edge")
    # networkx would make up a node that an edge misspells, and merge two with one id.
    pairs = [(edge("source"), edge("target")) for edge in edges]
    numbers = positions_of([node("id") for node in nodes], lambda at: nodes[at].line)
    edge_ends(pairs, numbers, lambda at: edges[at].line)
    try:
        source = from_networkx(networkx.parse_graphml(text))
    except (networkx.NetworkXError, ParseError, ValueError, LookupError, TypeError) as error:
        raise FormatError(f"This is not valid GraphML: {str(error).rstrip('.')}.") from None

    # Layout coordinates must not be taken for times.
    source.nodes = {name: own for name, own in source.nodes.items() if name not in ("x", "y")}

    def line(edge: int) -> int:
        ends = (source.key(source.src[edge]).strip(), source.key(source.dst[edge]).strip())
        return edges[pairs.index(ends)].line

    return build(source, fields, time_unit, line)


def _from_dax(root: _Element, fields: Fields) -> Graph:
    jobs = root.all("job", "dax", "dag")
    numbers = positions_of([job("id") for job in jobs], lambda at: jobs[at].line)
    tasks = {key: _job(job) for key, job in zip(numbers, jobs, strict=True)}
    for child in root.all("child"):
        for element in (e for e in (child, *child.all("parent")) if e("ref") not in tasks):
            raise unknown_task(element("ref"), f"for line {element.line}", [*tasks])
        tasks[child("ref")].parents += [parent("ref") for parent in child.all("parent")]
    # The size that a file's writer gives overrides those of its readers.
    files = sorted((f for task in tasks.values() for f in task.files), key=lambda f: f.link or "")
    sizes = dict.fromkeys((file.name for file in files), None)
    known = {file.name: file.size_in_bytes for file in files if file.size_in_bytes is not None}
    graph = workflow.assemble(tasks, sizes | known, fields)
    graph._native.order()
    return graph


def _job(job: _Element) -> workflow.Task:
    profiles = {p.attributes.get("key"): "".join(p.text).strip() for p in job.all("profile")}
    files = [
        {
            "name": use("file", "name"),
            "link": use("link"),
            "sizeInBytes": use.attributes.get("size"),
        }
        for use in job.all("uses")
    ]
    written: dict[str, Any] = {
        "runtime": job.attributes.get("runtime", profiles.get("runtime")),
        "coreCount": job.attributes.get("cores", profiles.get("cores", 1)),
        "files": files,
        "inputFiles": [file["name"] for file in files if file["link"] in ("input", "inout")],
        "outputFiles": [file["name"] for file in files if file["link"] == "output"],
    }
    try:
        return msgspec.convert(written, workflow.Task, strict=False)
    except msgspec.ValidationError as error:
        raise FormatError(f"The job on line {job.line} has a bad number: {error}.") from None
