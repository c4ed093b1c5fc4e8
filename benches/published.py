"""Published runs of language models, and how predictions are scored against them."""

import csv
import json

import numpy as np


def runs(folder, table, config_path, stored=None):
    """The rows of a table. Each one's config is saved before it is yielded.

    `stored` has the `quantization_config` for each value of the column `quantization`.
    """
    configs = json.loads((folder / "models.json").read_text())
    for run in csv.DictReader((folder / table).read_text().splitlines()):
        if run["model"] in configs:
            own = (stored or {}).get(run["quantization"])
            config = configs[run["model"]] | ({"quantization_config": own} if own else {})
            config_path.write_text(json.dumps(config))
        yield run


def errors(ratios):
    """Of predicted over measured."""
    median, tail = np.percentile(np.abs(np.subtract(ratios, 1)), [50, 90])
    cells = {"Median error": f"{median:.1%}", "90th percentile": f"{tail:.0%}"}
    return {"Runs": len(ratios), **cells, "Median ratio": f"{np.median(ratios):.2f}"}
