"""`quire quality`: what each cache format costs a model.

transformers runs the model, and every layer writes a real cache and attends to it through Quire's
public functions. So one process compares all formats, with the kernels if there is a GPU.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from ..api.attention import plan_attention, run_attention
from ..api.cache import write_kv_cache
from ..catalog.variants import QUANTISED_FORMATS
from ..core.formats import FORMATS, Format
from ..core.spec import AttentionSpec, check_block_size, check_head_size
from .bench.output import table
from .bench.command import at_least
from .pages import empty_cache

# Of the Python Language Reference, which Python ships for help().
_TOPICS = "objects execmodel calls assignment comparisons import try types specialnames"
_ATTENTION = "quire_quality"
_ROWS_AT_ONCE = 256  # Of logits, in float32.


@dataclass(frozen=True)
class Layer:
    """One layer's inputs for a window of text. Tensors are (tokens, heads, head size)."""

    spec: AttentionSpec  # With an unquantised cache.
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    softcap: float
    sinks: Tensor | None


@dataclass(frozen=True)
class Cache:
    attend: Callable[[Layer], Tensor]
    tokens_held: float  # Over the unquantised cache's.


@dataclass(frozen=True)
class Score:
    length: int
    windows: int
    cache: str
    tokens_held: float
    perplexity: float
    change: float  # Of the perplexity.
    divergence: float  # Mean KL, in nats, of the next token's distribution.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder")
    add(
        "--text",
        type=Path,
        metavar="FILE",
        help="UTF-8 text to score (default: part of the Python Language Reference)",
    )
    add(
        "--length",
        type=at_least(2),
        action="append",
        metavar="N",
        help="tokens in a window, up to the model's limit; may be repeated (default: 4096)",
    )
    add(
        "--windows",
        type=at_least(1),
        default=4,
        metavar="N",
        help="the most windows to score (default: %(default)s)",
    )
    add(
        "--cache",
        type=str.lower,
        action="append",
        choices=QUANTISED_FORMATS,
        help="only this format; may be repeated (default: all that fit the model)",
    )
    add("--block-size", type=int, default=64, metavar="N", help="tokens per page (default: 64)")
    add(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="of the model (default: the checkpoint's); with float32, attention takes bfloat16",
    )
    add("--trust-remote-code", action="store_true", help="let the model run code of its own")
    add("--json", action="store_true", help="report as JSON")


def attend(format: Format | None, layer: Layer) -> Tensor:
    """Writes a cache of this format, or an unquantised one, and attends to what it holds."""
    spec = layer.spec.with_format(format) if format else layer.spec
    tokens, place = len(layer.q), layer.q.device
    k, v, scales = empty_cache(spec, tokens, place)
    write_kv_cache(layer.k, layer.v, k, v, torch.arange(tokens, device=place), block_scales=scales)
    starts = torch.arange(2, dtype=torch.int32, device=place) * tokens
    return run_attention(
        plan_attention(spec, starts, tokens, seqused_k=starts[1:]),
        *(layer.q, k, v),
        block_table=torch.arange(len(k), dtype=torch.int32, device=place)[None],
        block_scales=scales,
        softmax_scale=layer.scale,
        softcap=layer.softcap,
        sinks=layer.sinks,
    )[0]


class Subject:
    """A model and a text, as the command's arguments name them."""

    def __init__(self, args: argparse.Namespace) -> None:
        check_block_size(args.block_size)
        text = (
            _read(args.text) if args.text else "\n".join(map(topics.__getitem__, _TOPICS.split()))
        )
        if find_spec("transformers") is None:
            raise ValueError("running a model needs transformers, which comes with vLLM")
        from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

        self._args = args
        tokenizer = self._load(AutoTokenizer)
        self._tokens = tokenizer(text, verbose=False).input_ids
        if len(self._tokens) < 2:
            raise ValueError(f"the text has {len(self._tokens)} tokens; at least 2 are needed")
        self._start = self._tokens[:1] if self._tokens[0] == tokenizer.bos_token_id else []

        AttentionInterface.register(_ATTENTION, self._attention)
        self._model = self._load(
            AutoModelForCausalLM, dtype=args.dtype, attn_implementation=_ATTENTION
        )
        self._config = self._model.config.get_text_config()
        if getattr(self._config, "kv_lora_rank", None):
            raise ValueError(
                "the model uses latent attention, whose cache has none of these formats"
            )
        try:
            self._model.to("cuda" if torch.cuda.is_available() else "cpu")
        except torch.OutOfMemoryError as error:
            raise ValueError("the model does not fit in the GPU's free memory") from error
        self.specs = self._find_layers()

    def _find_layers(self) -> list[AttentionSpec]:
        specs = []

        def note(layer: Layer) -> Tensor:
            specs.append(layer.spec)
            return layer.q.new_zeros((*layer.q.shape[:2], layer.spec.head_size_v))

        self._logits(self._windows(2)[0], note)
        if not specs:
            raise ValueError(f"transformers cannot give {self._args.model!r} another attention")
        return specs

    def caches(self) -> dict[str, Cache]:
        """Quire's formats: those that were asked for, or else all that fit the model."""

        def size(format: Format | None) -> int:
            return sum(
                spec.num_kv_heads
                * (format or spec.format).token_bytes(
                    spec.head_size, spec.head_size_v, self._args.block_size
                )
                for spec in self.specs
            )

        sizes = {each for spec in self.specs for each in (spec.head_size, spec.head_size_v)}
        caches = {}
        for name in self._args.cache or QUANTISED_FORMATS:
            format = FORMATS[name]
            if self._args.cache or not any(each % format.head_step for each in sizes):
                for each in sizes:
                    check_head_size("the model's head size", each, format)
                caches[name] = Cache(partial(attend, format), size(None) / size(format))
        return caches

    def score(self, caches: Mapping[str, Cache]) -> list[Score]:
        """At each length, the unquantised cache and then these."""
        from tqdm import tqdm  # type: ignore[import-untyped]

        caches = {"unquantised": Cache(partial(attend, None), 1), **caches}
        texts = [self._windows(length) for length in self._args.length or [4096]]
        total = len(caches) * sum(text.numel() for text in texts)
        with tqdm(total=total, unit="token", unit_scale=True) as bar:
            return [each for text in texts for each in self._compare(text, caches, bar)]

    def _load(self, kind: Any, **options: object) -> Any:
        name, trusted = self._args.model, self._args.trust_remote_code
        try:
            return kind.from_pretrained(name, trust_remote_code=trusted, **options)
        except Exception as error:  # The hub client's errors share no narrower base.
            raise ValueError(f"cannot load {name!r}: {error}") from error

    def _windows(self, length: int) -> Tensor:
        """Each starts as the whole text does, with the model's first token if it has one."""
        limit = getattr(self._config, "max_position_embeddings", None)
        step = min(length, limit or length, len(self._tokens)) - len(self._start)
        firsts = range(len(self._start), len(self._tokens) - step + 1, step)[: self._args.windows]
        return torch.tensor(
            [self._start + self._tokens[i : i + step] for i in firsts], device=self._model.device
        )

    @torch.no_grad()
    def _logits(self, window: Tensor, attend: Callable[[Layer], Tensor]) -> Tensor:
        self._attend = attend
        logits: Tensor = self._model(window[None], use_cache=False).logits[0, :-1]
        return logits

    def _compare(self, windows: Tensor, caches: Mapping[str, Cache], bar: Any) -> Iterator[Score]:
        totals = torch.zeros(len(caches), 2, dtype=torch.float64)
        for window in windows:
            exact = None
            for total, (name, cache) in zip(totals, caches.items(), strict=True):
                bar.set_description(name)
                logits = self._logits(window, cache.attend)
                exact = logits if exact is None else exact
                total += _loss_and_divergence(logits, exact, window[1:])
                bar.update(len(window))
        count, length = windows.shape
        means = (totals / (count * (length - 1))).tolist()
        for (name, cache), (loss, divergence) in zip(caches.items(), means, strict=True):
            change = math.expm1(loss - means[0][0])
            yield Score(length, count, name, cache.tokens_held, math.exp(loss), change, divergence)

    def _attention(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        """As transformers calls it, with tensors of (1, heads, tokens, head size)."""
        if not getattr(module, "is_causal", True):
            raise ValueError(f"{self._args.model!r} is an encoder; only a decoder has a perplexity")
        dtype, sinks = torch.bfloat16 if q.dtype == torch.float32 else q.dtype, options.get("s_aux")
        spec = AttentionSpec(
            num_heads=q.shape[1],
            num_kv_heads=k.shape[1],
            head_size=k.shape[3],
            head_size_v=v.shape[3],
            dtype=dtype,
            kv_dtype=dtype,
            block_size=self._args.block_size,
            window=((options.get("sliding_window") or 0) - 1, -1),
            sinks=sinks is not None,
        )
        rows = [x[0].transpose(0, 1).to(dtype).contiguous() for x in (q, k, v)]
        layer = Layer(
            *(spec, rows[0], rows[1], rows[2]),
            scale=options.get("scaling"),
            softcap=options.get("softcap") or 0.0,
            sinks=None if sinks is None else sinks.float(),
        )
        return self._attend(layer)[None].to(q.dtype), None


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error.reason}); save it as that") from error


def _loss_and_divergence(logits: Tensor, exact: Tensor, targets: Tensor) -> Tensor:
    """Each summed over the tokens."""
    sums = logits.new_zeros(2, dtype=torch.float64)
    parts = (torch.split(x, _ROWS_AT_ONCE) for x in (logits, exact, targets[:, None]))
    for own, reference, target in zip(*parts, strict=True):
        own, reference = (x.float().log_softmax(-1) for x in (own, reference))
        sums[0] -= own.gather(1, target).sum()
        sums[1] += (reference.exp() * (reference - own)).sum()
    return sums.cpu()


def render(scores: Sequence[Score], as_json: bool) -> str:
    if as_json:
        return json.dumps([asdict(each) for each in scores], indent=2)
    header = ["Windows", "Cache", "Tokens held", "Perplexity", "Change", "KL divergence"]
    rows = [
        [
            f"{each.windows} x {each.length}",
            each.cache,
            f"{each.tokens_held:.2f}x",
            f"{each.perplexity:.3f}",
            f"{each.change:+.1%}",
            f"{each.divergence:.4f}",
        ]
        for each in scores
    ]
    return table(header, rows, 2)


def run(args: argparse.Namespace) -> int:
    subject = Subject(args)
    print(render(subject.score(subject.caches()), args.json))
    return 0
