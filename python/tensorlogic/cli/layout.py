"""How help and summaries are laid out. A pipe gets the same text as a terminal, but unstyled."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import click


class Section(NamedTuple):
    """A heading in a command's help, with the names of its parameters."""

    title: str
    names: str
    example: str = ""


class _Sectioned(click.Command):
    sections: Sequence[Section] = ()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (own for own in self.get_params(ctx) if isinstance(own, click.Option))
        records = {own.name: own.get_help_record(ctx) for own in options}
        listed = " ".join(section.names for section in self.sections).split()
        others = " ".join(str(name) for name in records if name not in listed)
        for title, names, example in [*self.sections, Section("Output", others)]:
            with formatter.section(click.style(title, bold=True)):
                for line in example.splitlines():
                    formatter.write(f"{'':{formatter.current_indent}}{line}\n")
                found = filter(None, map(records.get, names.split()))
                rows = [
                    (flags, text.removesuffix("  [x>=1]").replace("; x>=1", ""))
                    for flags, text in found
                ]
                formatter.write("\n" if example and rows else "")
                if rows:
                    formatter.write_dl(rows, col_max=26)


def command(name: str, *sections: Section) -> Callable[[Callable[..., Any]], click.Command]:
    """As `click.command`, with its options in sections. Any others come last, under Output."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        made = click.command(name, cls=_Sectioned)(function)
        made.sections = sections
        return made

    return decorate


def show(summary: object) -> None:
    """With headings, and the first row of each table that has no figure, in bold."""
    sections = []
    for lines in (section.split("\n") for section in str(summary).split("\n\n")):
        headings = len([*takewhile(lambda line: not line.startswith(" "), lines)])
        if headings < len(lines):
            first = lines[headings]
            has_header = first.count("  ") > 2 and not any(map(str.isdigit, first))
            for at in range(headings + has_header):
                lines[at] = click.style(lines[at], bold=True)
        sections.append("\n".join(lines))
    click.echo("\n\n".join(sections))
