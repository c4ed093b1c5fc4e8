"""Quantized formats: which of a model's matrices each packs, and into how many bytes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import ceil, prod
from typing import Any, NamedTuple, Self

from tensorlogic.errors import FormatError
from tensorlogic.llm.weights import Matrix, Packed, first_expert

Config = Mapping[str, Any]


class Packing(NamedTuple):
    """How a matrix is stored."""

    # The type that its matmul computes in if the card can, or else `int4`, `int8` or `nf4`.
    format: str
    bits: int
    # The bytes of the scale and zero point of each group.
    group_bytes: float
    # The outputs and inputs that a group spans. 0 is all of them.
    group: tuple[int, int] = (1, 0)
    # Extra bytes for each input column, such as GPTQ's group index.
    column_bytes: int = 0

    def of(self, matrix: Matrix) -> Packed:
        shape = matrix.outputs, matrix.inputs
        spans = zip(shape, self.group, strict=True)
        groups = prod(ceil(size / (span or size)) for size, span in spans)
        nbytes = ceil(prod(shape) * self.bits / 8 + groups * self.group_bytes)
        nbytes += matrix.inputs * self.column_bytes
        return Packed(max(1, matrix.experts) * nbytes, self.format, self.group)


Scheme = Callable[[Matrix], Packing | None]

# The formats that `quantization=` names.
BY_NAME = {
    "int8": Packing("int8", 8, 4),
    "fp8": Packing("fp8", 8, 4, (128, 128)),
    "int4": Packing("int4", 4, 2, (1, 128)),
    "nf4": Packing("nf4", 4, 4, (1, 64)),
    "nvfp4": Packing("nvfp4", 4, 1, (1, 16)),
}
_MXFP4, _MXFP8 = Packing("mxfp4", 4, 1, (1, 32)), Packing("fp8", 8, 1, (1, 32))


def pack(matrices: Iterable[Matrix], scheme: Scheme) -> dict[str, Packed]:
    return {matrix.name: packing.of(matrix) for matrix in matrices if (packing := scheme(matrix))}


def cache_dtype(fields: Config, side_file: Config | None) -> str | None:
    """`fp8`, if ModelOpt or compressed-tensors calibrated the checkpoint for such a KV cache."""
    holders = (fields, fields.get("text_config") or {})
    configs = [
        *(own.get("quantization_config") for own in holders),
        (side_file or {}).get("quantization"),
    ]
    keys = ("kv_cache_quant_algo", "kv_cache_scheme")
    return "fp8" if any(own.get(key) for own in configs if own for key in keys) else None


class Quantization(NamedTuple):
    """How a checkpoint says that it is quantized."""

    method: str
    config: Config
    # Whether it is the text model's own, and so covers nothing else.
    is_of_text: bool = False

    @classmethod
    def of(cls, fields: Config, side_file: Config | None) -> Self | None:
        """From the fields of `config.json`, and ModelOpt's `hf_quant_config.json`."""
        text = fields.get("text_config") or {}
        own = fields.get("quantization_config") or fields.get("compression_config")
        config = own or text.get("quantization_config")
        if not isinstance(config or {}, Mapping):
            raise FormatError("The config's quantization_config must be a JSON object.")
        is_bnb = config and (config.get("load_in_4bit") or config.get("load_in_8bit"))
        named = "bitsandbytes" if is_bnb else (config or {}).get("quant_method")
        method = str(getattr(named, "value", named or "")).lower()
        if not method and "bits" in (fields.get("quantization") or config or {}):
            raise FormatError(
                "This is an MLX checkpoint, quantized for Apple's framework, which neither "
                "Transformers nor vLLM loads. Give the repository that it was made from, with a "
                "quantization such as nf4."
            )
        side = (side_file or {}).get("quantization") or side_file or {}
        if method.startswith("modelopt") or (
            not method and "quant_algo" in {**(config or {}), **side}
        ):
            merged = {**(config or {}), **side}
            # ModelOpt also writes the file if only the KV cache is quantized.
            return cls("modelopt", merged) if merged.get("quant_algo") else None
        if not config:
            return None
        return cls(method, {"expert_dtype": fields.get("expert_dtype"), **config}, not own)

    def packed(self, matrices: list[Matrix], stored: Mapping[str, int | None]) -> dict[str, Packed]:
        """`stored` has the sizes that the headers give, which are believed before the config."""
        unseen = [matrix for matrix in matrices if matrix.name not in stored]
        is_known = self.method in _SCHEMES
        if not is_known and (not stored or any(matrix.in_layer for matrix in unseen)):
            raise FormatError(
                f"The config's quantization, {self.method!r}, is not one of {', '.join(_SCHEMES)}, "
                "so only its safetensors could tell its size. Give a repository that has them, "
                "or the unquantized model and a quantization."
            )
        said = self._as_configured(matrices) if is_known else {}
        found = {matrix.name: said[matrix.name] for matrix in unseen if matrix.name in said}
        for matrix in matrices:
            if nbytes := stored.get(matrix.name):
                like = said.get(matrix.name, Packed(0, self.method))
                found[matrix.name] = like._replace(nbytes=nbytes)
        return found

    def _as_configured(self, matrices: list[Matrix]) -> dict[str, Packed]:
        covered = [matrix for matrix in matrices if matrix.is_text or not self.is_of_text]
        try:
            return pack(covered, _SCHEMES[self.method](self.config))
        except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
            raise FormatError(
                f"The quantization_config is incomplete or malformed: {error!r}. "
                "Mend it, or give the unquantized model and a quantization."
            ) from error


def _listed(patterns: Iterable[str] | None, are_globs: bool = False) -> Callable[[Matrix], bool]:
    """A pattern is whole parts of a path, with `*` for any, or `re:` and a regular expression.

    Transformers also reads each as a regular expression, unless they `are_globs` as in ModelOpt.
    """
    globs, expressions = set[str](), set[str]()
    for pattern in map(first_expert, patterns or ()):
        if pattern.startswith("re:"):
            expressions.add(pattern[3:])
            continue
        globs.add(re.escape(pattern.removesuffix(".weight")).replace(r"\*", ".*"))
        if not are_globs and re.search(r"[*+\\(\[|$^]", pattern):
            with suppress(re.error):
                expressions.add(re.compile(rf"(?:{pattern})(?:(?<=\.)|(?=\.|$))").pattern)
    if globs:
        expressions.add(rf"(?:[^.]+\.)*(?:{'|'.join(globs)})(?:\.|$)")
    compiled = [*map(re.compile, expressions)]
    return lambda matrix: any(own.match(path) for own in compiled for path in matrix.paths)


def _spared(config: Config, *keys: str, are_globs: bool = False) -> Callable[[Matrix], bool]:
    return _listed([pattern for key in keys for pattern in config.get(key) or ()], are_globs)


def _grouped(config: Config) -> tuple[int, int]:
    return 1, max(0, config.get("group_size", 128))


def _awq(config: Config) -> Scheme:
    bits, spared = config.get("bits", 4), _spared(config, "modules_to_not_convert")
    zero_point = bits / 8 if config.get("zero_point", True) else 0
    packing = Packing(f"int{bits}", bits, 2 + zero_point, _grouped(config))
    return lambda matrix: packing if matrix.in_layer and not spared(matrix) else None


def _gptq(config: Config) -> Scheme:
    """It covers the text model's layers, or the blocks and modules that it lists."""
    bits, blocks = config["bits"], config.get("block_name_to_quantize")
    packing = Packing(f"int{bits}", bits, 2 + bits / 8, _grouped(config), column_bytes=4)
    in_block = _listed(blocks.split(",") if isinstance(blocks, str) else blocks)
    steps = config.get("modules_in_block_to_quantize") or ()
    chosen = _listed(name for step in steps for name in ([step] if isinstance(step, str) else step))
    # GPTQModel spares the modules whose patterns begin with a minus.
    spared = _listed(f"re:{key[2:]}" for key in config.get("dynamic") or () if key.startswith("-:"))

    def scheme(matrix: Matrix) -> Packing | None:
        if matrix.is_head:
            return packing if config.get("lm_head") else None
        is_covered = in_block(matrix) if blocks else matrix.in_layer and matrix.is_text
        return (
            packing if is_covered and (not steps or chosen(matrix)) and not spared(matrix) else None
        )

    return scheme


def bitsandbytes(config: Config) -> Scheme:
    """It replaces only linear layers, so experts that are stacked in a tensor are spared."""
    spared, packing = _spared(config, "llm_int8_skip_modules"), BY_NAME["int8"]
    if config.get("load_in_4bit"):
        # Double quantization stores each scale in a byte, and a scale for each 256 of those.
        scale = 1 + 4 / 256 if config.get("bnb_4bit_use_double_quant") else 4
        packing = BY_NAME["nf4"]._replace(group_bytes=scale)
    return lambda matrix: None if matrix.is_head or matrix.experts or spared(matrix) else packing


def _fp8(config: Config) -> Scheme:
    spared, listed = _spared(config, "modules_to_not_convert", "ignored_layers"), _by_layer(config)
    scale = 1 if config.get("scale_fmt") == "ue8m0" else 4
    per_row = int(config["quant_method"] == "fbgemm_fp8")
    rows, columns = config.get("weight_block_size") or (per_row, 0)
    packing = (
        _MXFP8 if config["quant_method"] == "mxfp8" else Packing("fp8", 8, scale, (rows, columns))
    )
    experts = _MXFP4._replace(group_bytes=scale) if config.get("expert_dtype") == "fp4" else packing

    def scheme(matrix: Matrix) -> Packing | None:
        if matrix.is_head or spared(matrix):
            return None
        return listed(matrix) or (experts if matrix.experts else packing)

    return scheme


def _mxfp4(config: Config) -> Scheme:
    spared = _spared(config, "modules_to_not_convert")
    return lambda matrix: _MXFP4 if matrix.experts and not spared(matrix) else None


def _compressed_tensors(config: Config) -> Scheme:
    spared, groups = _spared(config, "ignore", are_globs=True), []
    for group in (config.get("config_groups") or {}).values():
        if how := group.get("weights"):
            targets = group.get("targets") or ["Linear"]
            packing = _compressed(how, group.get("input_activations"))
            groups.append(("Linear" in targets, _listed(targets, are_globs=True), packing))
    # A group that names a module is preferred to one for all linear layers.
    groups.sort(key=lambda group: group[0])

    def scheme(matrix: Matrix) -> Packing | None:
        found = (own for is_general, is_target, own in groups if is_general or is_target(matrix))
        return None if spared(matrix) else next(found, None)

    return scheme


def _compressed(how: Config, activations: Config | None) -> Packing:
    bits, size = how.get("num_bits", 8), max(0, how.get("group_size") or 0)
    is_float = how.get("type") == "float"
    format = f"int{bits}"
    if is_float and bits == 4:
        format = "nvfp4" if size == 16 and activations else "mxfp4"
    elif bits == 8 and activations:
        format = "fp8" if is_float else "w8a8"
    rows, columns = how.get("block_structure") or (int(how.get("strategy") != "tensor"), size)
    scale = 1 if is_float and size in (16, 32) else 2
    zero_point = 0 if how.get("symmetric", True) else bits / 8
    index = 4 if how.get("actorder") == "group" else 0
    return Packing(format, bits, scale + zero_point, (rows, columns), index)


def _modelopt(config: Config) -> Scheme:
    spared = _spared(config, "exclude_modules", "ignore", are_globs=True)
    if config["quant_algo"] == "MIXED_PRECISION":
        return _by_layer({"quantized_layers": config["quantized_layers"]})
    packing = _algorithm(config["quant_algo"])
    return lambda matrix: None if matrix.is_head or spared(matrix) else packing


def _by_layer(config: Config) -> Scheme:
    """ModelOpt's table of an algorithm for each module."""
    paths = defaultdict[str, list[str]](list)
    for path, how in (config.get("quantized_layers") or {}).items():
        paths[how["quant_algo"]].append(path)
    groups = [(_listed(own, are_globs=True), _algorithm(name)) for name, own in paths.items()]
    return lambda matrix: next((packing for is_in, packing in groups if is_in(matrix)), None)


def _algorithm(name: str) -> Packing:
    """By the first of these words that ModelOpt's name for it has."""
    known = {
        "W4A16_NVFP4": BY_NAME["nvfp4"]._replace(format="int4"),
        "NVFP4": BY_NAME["nvfp4"],
        "MXFP4": _MXFP4,
        "MXFP8": _MXFP8,
        "AWQ": BY_NAME["int4"],
        "FP8": Packing("fp8", 8, 4, (0, 0)),
        "INT8": Packing("w8a8", 8, 4),
    }
    for word, packing in known.items():
        if word in name.upper():
            return packing
    raise ValueError(f"the quant_algo {name} is unknown")


_SCHEMES: dict[str, Callable[[Config], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _gptq,
    "bitsandbytes": bitsandbytes,
    "fp8": _fp8,
    "mxfp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
