"""A model's layers as a serving engine runs them, read from the modules that Transformers builds.

An engine has kernels of its own, so all that carries over from the model's code is its weights
and what each layer attends to. Matrices are cut as in Megatron-LM: the first of each block by its
outputs, and the last by its inputs.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import torch

from tensorlogic.errors import GraphError
from tensorlogic.llm import models
from tensorlogic.llm.weights import Matrix, Packed, is_text, plain_sizes
from tensorlogic.pytorch.importer.convert import identity
from tensorlogic.pytorch.layers import LayerStructure

_BY_INPUTS = re.compile(
    r"(o|o_b|out|down|c)_proj|dense|dense_4h_to_h|fc2|fc_out|w2|wo|output_linear|linear_out|linear_fc2|x_proj"
)
# Routers, the projections into a latent, and sparse attention's indexer are whole on every card.
_WHOLE = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate|q_a_proj|kv_a_proj\w*|kv_proj|indexer|compressor|"
    r"\w*latent_proj|per_layer\w*)(\.|$)"
)
_RECURRENT = re.compile(r"Mamba|Mixer|Delta|Linear_?Attention|Lightning|ShortConv|Recurrent", re.I)
_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk", "moe_k", "top_k")
# Engines pad the vocabulary to a multiple of this, so that the cards can share it.
_VOCABULARY_PADDING = 64


class Habits(NamedTuple):
    """How an engine treats one kind of model on one kind of card."""

    # Whether it runs the model at all, and any recurrent layers in it.
    runs: bool
    runs_recurrences: bool
    # Whether it can be tensor parallel, and pipeline parallel.
    cuts_matrices: bool
    cuts_stages: bool
    # If not, latent attention caches whole keys and values.
    caches_latents: bool
    # The sines and cosines of every position.
    keeps_rotary_table: bool
    # The embeddings and the head.
    has_ends_on_every_stage: bool
    # By format, the multiples to which a card's slice of an expert and the hidden size are padded.
    expert_tiles: tuple[tuple[str, tuple[int, int]], ...]
    # Whether a cut of experts may go through a group of weights that share a scale.
    parts_expert_groups: bool


class Matmul(NamedTuple):
    """Matrices with one input are fused into one, as the queries', keys' and values' are."""

    # Within its layer.
    name: str
    # The outputs of each part.
    parts: tuple[int, ...]
    inputs: int
    # How many are stacked. It is 0 for a linear layer.
    experts: int
    # `outputs` or `inputs`, unless it is whole on every card.
    cut: str | None
    # Whether it belongs to attention or a recurrence, and not to the MLP.
    mixes_tokens: bool
    weight: Packed
    # Of its outputs, those that are keys and values.
    kv_outputs: int = 0


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    # The width of a latent KV cache, which all heads share and every card holds whole.
    latent: int = 0
    # How far back it looks: a sliding window, or the current chunk of that size.
    window: int | None = None
    is_chunked: bool = False
    # Sparse attention scores every token with an indexer of this many heads and this width,
    # and attends to the `top_k`.
    indexer: tuple[int, int] = (0, 0)
    top_k: int | None = None
    # So many tokens share one entry of the KV cache.
    compression: int = 1
    # Some layers read the KV cache of an earlier one.
    owns_cache: bool = True

    def kv_heads_on(self, cards: int) -> int:
        """In all. With more cards than KV heads, the heads are copied."""
        return max(self.kv_heads, cards)

    def token_bytes(self, itemsize: float, cards: int) -> float:
        """What each of so many tensor-parallel cards caches for a token."""
        own = self.kv_heads_on(cards) // cards * (self.key_width + self.value_width)
        return ((self.latent or own) * itemsize + self.index_bytes) / self.compression

    @property
    def index_bytes(self) -> int:
        """The indexer's key for a token. Beside a latent it is FP8, with a float32 scale."""
        width = self.indexer[1]
        return width + 4 if width and self.latent else 2 * width


class Recurrence(NamedTuple):
    """A state of fixed size for each sequence, as in Mamba and linear attention."""

    state_bytes: int
    # The elements that each token updates.
    elements: int
    # Counts of heads and groups, which the cards must divide.
    heads: tuple[int, ...]
    # With a single group, the outputs of the first projection that every card computes.
    shared_outputs: int


class Layer(NamedTuple):
    """Layers that are alike are equal."""

    matmuls: tuple[Matmul, ...]
    attention: Attention | None
    recurrence: Recurrence | None
    # Norms, biases and the like, which every card holds.
    small_bytes: int


class Architecture:
    """`packed` has the weights that are quantized. Towers for images and sound are left out."""

    def __init__(
        self, model: Any, matrices: list[Matrix], packed: Mapping[str, Packed], habits: Habits
    ) -> None:
        self.habits = habits
        self._model, self._configs = model, models.layer_configs(model)
        self._config = self._configs[0]
        self.dtype: str = models.type_name(model.dtype)
        self.itemsize: int = model.dtype.itemsize
        self._sizes = plain_sizes(model) | {name: own.nbytes for name, own in packed.items()}
        self._weights = {m.name: Packed(self._sizes[m.name], self.dtype) for m in matrices} | dict(
            packed
        )
        named = {
            identity(own): name
            for name, own in reversed([*model.state_dict(keep_vars=True).items()])
        }
        # Of the whole model, with its towers.
        self.weight_bytes = sum(self._sizes[name] for name in _owners(model))

        self.paths = self._decoder_layers()
        inside = defaultdict[str, list[Matrix]](list)
        for matrix in matrices:
            inside[re.sub(r"(?<=\d)\..*", "", matrix.name, count=1)].append(matrix)
        self.layers = [self._layer(path, at, inside[path]) for at, path in enumerate(self.paths)]
        # The layers that differ, and each layer's position among those.
        self.kinds = [*dict.fromkeys(self.layers)]
        self.kind_of = [self.kinds.index(layer) for layer in self.layers]
        self.experts = max((m.experts for own in self.layers for m in own.matmuls), default=0)
        self.top_k = min(self.experts, _setting(self._config, *_TOP_K) or 1)

        table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        self.vocabulary = -(-len(head) // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        self.hidden: int = head.shape[1]
        self.is_tied, head_name = head is table, named[identity(head)]
        # Some models have a further table of embeddings for each layer.
        tables = [
            f"{path}.weight"
            for path, own in model.named_modules()
            if isinstance(own, torch.nn.Embedding)
            and is_text(path)
            and (own.weight is table or "per_layer" in path)
        ]
        self.embedding_bytes = (
            sum(self._sizes[name] for name in tables) * self.vocabulary // len(head)
        )
        own = self._weights.get(head_name, Packed(self._sizes[head_name], self.dtype))
        self.head = own._replace(nbytes=own.nbytes * self.vocabulary // len(head))
        counted = (*(f"{path}." for path in self.paths), head_name, *tables)
        rest = (name for name in _owners(model) if is_text(name) and not name.startswith(counted))
        # The last norm, and any learned positions.
        self.shared_bytes = sum(self._sizes[name] for name in rest)
        is_rotary = getattr(self._config, "position_embedding_type", "rope") in ("rope", "rotary")
        self._positions = (
            (models.length_limit(model) or 0) if is_rotary and habits.keeps_rotary_table else 0
        )

    def _decoder_layers(self) -> list[str]:
        paths = [path for path in LayerStructure(self._model, False).layers if is_text(path)]
        lists = Counter(path.rpartition(".")[0] for path in paths).most_common(1)
        if self._model.config.is_encoder_decoder or not lists:
            raise GraphError(
                f"{type(self._model).__name__} is not a decoder-only model, and only those are "
                "planned for vLLM. Plan its generation with the eager runtime."
            )
        return [path for path in paths if path.rpartition(".")[0] == lists[0][0]]

    def rotary_bytes(self, stage: range) -> int:
        """There is a table for each kind of layer that has settings, and a longer one for video."""
        settings = getattr(self._config, "rope_parameters", None) or {}
        has_several = any(isinstance(own, dict) for own in settings.values())
        kinds = (own for at in stage if settings and (own := self.layers[at].attention))
        widths = {has_several and own.window: own.key_width for own in kinds}.values()
        share, latent = (
            settings.get("partial_rotary_factor") or 1,
            _setting(self._config, "qk_rope_head_dim"),
        )
        positions = self._positions * (4 if "mrope_section" in settings else 1)
        return round(positions * sum(latent or share * width for width in widths) * self.itemsize)

    def _layer(self, path: str, index: int, matrices: list[Matrix]) -> Layer:
        module, attention, recurrence, mixers = (
            self._model.get_submodule(path),
            None,
            None,
            list[str](),
        )
        for name, inner in module.named_modules():
            kind, prefix = type(inner).__name__, f"{path}.{name}."
            own = {
                m.name[len(prefix) :].removesuffix(".weight"): m
                for m in matrices
                if m.name.startswith(prefix)
            }
            if not name or not own or prefix.startswith(tuple(mixers)):
                continue
            if _RECURRENT.search(kind) and not re.search("MLP|DecoderLayer", kind):
                recurrence = self._recurrence(inner, own)
            elif "Attention" in kind or "MLA" in kind:
                attention = self._attention(inner, index, own)
            else:
                continue
            mixers.append(prefix)
        fused: dict[object, Matmul] = {}
        for matrix in matrices:
            new = self._matmul(matrix, path, matrix.name.startswith(tuple(mixers)), attention)
            alike = (new.name.rpartition(".")[0], *new[2:6], new.weight.format)
            key = new.name if new.cut == "inputs" else alike
            fused[key] = _fused(fused[key], new) if key in fused else new
            if new.name.endswith("attn.k_proj") and not any(
                ".v_proj." in own.name for own in matrices
            ):
                # Where the values are the keys, the engine still has a matrix for each.
                fused[key] = _fused(fused[key], new._replace(name="v_proj"))
        names = {f"{path}.{name}" for name, _ in module.named_parameters()}
        small = sum(self._sizes[name] for name in names - {m.name for m in matrices})
        return Layer(tuple(fused.values()), attention, recurrence, small)

    def _matmul(
        self, matrix: Matrix, layer: str, mixes: bool, attention: Attention | None
    ) -> Matmul:
        name = matrix.name.removeprefix(f"{layer}.").removesuffix(".weight")
        own, kv_outputs = name.rpartition(".")[2], 0
        cut = None if _WHOLE.search(name) else "inputs" if _BY_INPUTS.fullmatch(own) else "outputs"
        if attention and mixes and cut == "outputs" and not attention.latent:
            queries = attention.heads * attention.key_width
            kv_outputs = matrix.outputs if own in ("k_proj", "v_proj") else 0
            if re.search("qkv|c_attn|query_key_value|W_pack", own):
                kv_outputs = matrix.outputs - queries
        parts = (matrix.outputs // 2,) * 2 if "gate_up" in own else (matrix.outputs,)
        weight = self._weights[matrix.name]
        return Matmul(name, parts, matrix.inputs, matrix.experts, cut, mixes, weight, kv_outputs)

    def _attention(self, module: Any, index: int, matrices: dict[str, Matrix]) -> Attention:
        config = self._configs[index % len(self._configs)]
        heads, kv_heads = models.head_counts(config)
        width = (
            _setting(module, "qk_head_dim", "head_dim", "head_size") or config.hidden_size // heads
        )
        if keys := matrices.get("k_proj"):
            kv_heads = keys.outputs // width
        elif _setting(config, "multi_query") and not _setting(config, "new_decoder_architecture"):
            kv_heads = 1
        else:
            kv_heads = _setting(module, "num_kv_heads") or kv_heads
        values = _setting(module, "v_head_dim") or width
        heads = matrices["o_proj"].inputs // values if "o_proj" in matrices else heads
        latent = _setting(module, "kv_lora_rank") and module.kv_lora_rank + module.qk_rope_head_dim
        if latent and not self.habits.caches_latents:
            # The values are padded to the keys' width.
            latent, kv_heads, values = 0, heads, width
        latent = latent or (matrices["kv_proj"].outputs if "kv_proj" in matrices else 0)

        kinds = getattr(config, "layer_types", None)
        kind = kinds[index] if kinds else "sliding_attention"
        windows = {
            "sliding_attention": "sliding_window",
            "chunked_attention": "attention_chunk_size",
        }
        window = _setting(config, windows[kind]) if kind in windows else 0
        has_indexer = any("indexer" in name for name in matrices)
        indexer = _setting(config, "index_n_heads"), _setting(config, "index_head_dim")
        return Attention(
            heads,
            1 if latent else kv_heads,
            width,
            values,
            latent,
            window or None,
            is_chunked=kind == "chunked_attention",
            indexer=indexer if has_indexer else (0, 0),
            top_k=_setting(config, "index_topk") if "indexed" in kind or has_indexer else None,
            compression=_setting(getattr(module, "compressor", None), "compress_rate") or 1,
            owns_cache=not _setting(module, "is_kv_shared_layer"),
        )

    def _recurrence(self, module: Any, matrices: dict[str, Matrix]) -> Recurrence:
        """A convolution keeps its last inputs, and each channel has a vector of state."""
        convolutions = [own.weight for own in module.modules() if isinstance(own, torch.nn.Conv1d)]
        recent = sum(len(weight) * (weight.shape[-1] - 1) for weight in convolutions)
        last = [own for name, own in matrices.items() if name in ("out_proj", "o_proj")]
        depth = _setting(module, "ssm_state_size", "state_size", "head_k_dim", "head_dim")
        elements = prod(own.inputs for own in last[:1]) * depth
        usual = "float32" if self._config.model_type.startswith("nemotron_h") else self.dtype
        stated = _setting(self._config, "mamba_ssm_cache_dtype", "mamba_ssm_dtype")
        itemsize = 4 if models.type_name(stated or usual) == "float32" else self.itemsize
        counts = (_setting(module, name) for name in ("num_heads", "n_groups", "num_k_heads"))
        heads = tuple(count for count in counts if count > 1)
        shared = 2 * depth if _setting(module, "n_groups") == 1 else 0
        return Recurrence(recent * self.itemsize + elements * itemsize, elements, heads, shared)


def _setting(holder: object, *names: str) -> Any:
    """The first of these attributes that is set, or else 0."""
    return next((value for name in names if (value := getattr(holder, name, None))), 0)


def _owners(model: Any) -> list[str]:
    """The names of its parameters and buffers. One that is tied has only its first."""
    return [name for name, _ in (*model.named_parameters(), *model.named_buffers())]


def _fused(first: Matmul, second: Matmul) -> Matmul:
    """Named as engines do: `q_proj`, `k_proj` and `v_proj` make `qkv_proj`."""
    stem = second.name.rpartition(".")[2]
    joint = "" if re.fullmatch(r"[a-z]_proj", stem) else "_"
    return first._replace(
        name=first.name.removesuffix("_proj") + joint + stem,
        parts=first.parts + second.parts,
        weight=first.weight._replace(nbytes=first.weight.nbytes + second.weight.nbytes),
        kv_outputs=first.kv_outputs + second.kv_outputs,
    )
