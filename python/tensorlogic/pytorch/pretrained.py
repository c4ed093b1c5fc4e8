"""Habits of Transformers that both tracing and generation must allow for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR
from typing import Any

import torch


def widening(model: Any) -> dict[str, int]:
    """The bytes that `from_pretrained` adds to the parameters that it keeps in float32."""
    dtype, patterns = getattr(model, "dtype", None), list[str]()
    if dtype in (torch.float16, torch.bfloat16):
        patterns += getattr(model, "_keep_in_fp32_modules_strict", None) or []
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or []
    named = model.named_parameters() if patterns else ()
    return {name: p.nbytes for name, p in named if p.dtype == dtype and _is_listed(name, patterns)}


def _is_listed(path: str, patterns: Any) -> bool:
    """A pattern is whole parts of the path, with `*` for any."""
    parts = (re.escape(pattern).replace(r"\*", ".*") for pattern in patterns)
    return re.search(rf"(^|\.)({'|'.join(parts)})(\.|$)", path) is not None


@contextmanager
def quietly() -> Iterator[None]:
    """Silences Transformers' advice, which would be about our calls and not the user's."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity(ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(level)
