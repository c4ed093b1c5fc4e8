import pytest

import tensorlogic as tl


@pytest.fixture
def load(tmp_path):
    """Loads text from a file of this name."""

    def run(name, text, **options):
        (tmp_path / name).write_bytes(text.encode())
        return tl.load(tmp_path / name, **options)

    return run
