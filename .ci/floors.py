"""Prints pip constraints that hold what users install to the lowest versions that we admit."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
for_users = [extras[name] for name in extras.keys() - {"test", "test-torch", "lint", "bench"}]
for requirement in sorted({r for own in (project["dependencies"], *for_users) for r in own}):
    print(re.sub(r"(\[.*])?>=([\d.]+).*", r"==\2", requirement))
