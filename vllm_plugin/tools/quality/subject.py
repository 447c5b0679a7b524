"""A model in transformers, whose layers attend through whatever cache they are given."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ...api.transformers_call import ModelCall
from ...catalog.variants import QUANTISED_FORMATS
from ...core.formats import FORMATS, SKIM, Format
from ...core.spec import AttentionSpec, check_block_size, check_head_size
from .attention import Batch, Layer, Request, attend
from .tasks import Sample, Tasks, read_text

_ATTENTION = "quire_quality"


@dataclass(frozen=True)
class Cache:
    attend: Callable[[Layer], Tensor]
    tokens_held: float  # Over the unquantised cache's.


def _no_attention(layer: Layer) -> Tensor:
    return layer.q.new_zeros((*layer.q.shape[:2], layer.spec.head_size_v))


class Subject:
    """A model and a text, as the command's arguments name them."""

    def __init__(self, args: argparse.Namespace) -> None:
        check_block_size(args.block_size)
        text = read_text(args.text)
        if find_spec("transformers") is None:
            raise ValueError("running a model needs transformers, which comes with vLLM")
        from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

        self._args = args
        tokenizer = self._load(AutoTokenizer)
        self._tokens = tokenizer(text, verbose=False).input_ids
        self._encode = partial(tokenizer.encode, add_special_tokens=False)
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
        first = self._tokens[:1]
        self._one_token = Batch(
            [], [Request([], first, first)], args.block_size, self._model.device
        )
        self.specs = self._find_layers()
        # A convolution or a recurrence would run from one request of a batch into the next.
        self.takes_questions = not ModelCall(self._model, {}).mixes_outside_attention()

    def _find_layers(self) -> list[AttentionSpec]:
        specs = []

        def note(layer: Layer) -> Tensor:
            specs.append(layer.spec)
            return _no_attention(layer)

        self.states(self._one_token, note)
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
        skims = {f"{SKIM.name} x{each:g}": each for each in self._args.skim or ()}
        asked = [*(self._args.cache or ()), *[SKIM.name] * bool(skims)]
        for name in asked if self._args.cache else QUANTISED_FORMATS:
            format = FORMATS[name]
            invariant = format.skims and any(spec.batch_invariant for spec in self.specs)
            if name in asked or not (invariant or any(each % format.head_step for each in sizes)):
                for each in sizes:
                    check_head_size("the model's head size", each, format)
                held = size(None) / size(format)
                for row, skim in (skims if format is SKIM and skims else {name: None}).items():
                    caches[row] = Cache(partial(attend, format, skim=skim), held)
        return caches

    def _load(self, kind: Any, **options: object) -> Any:
        name, trusted = self._args.model, self._args.trust_remote_code
        try:
            return kind.from_pretrained(name, trust_remote_code=trusted, **options)
        except Exception as error:  # The hub client's errors share no narrower base.
            raise ValueError(f"cannot load {name!r}: {error}") from error

    def tasks(self, length: int) -> Tasks:
        limit = getattr(self._config, "max_position_embeddings", None) or length
        length = min(length, limit, len(self._tokens))
        return Tasks(self._start, self._tokens[len(self._start) :], self._encode, length)

    def batch(self, sample: Sample) -> Batch:
        requests = [request for _, request in sample.requests]
        return Batch(sample.context, requests, self._args.block_size, self._model.device)

    def states(self, batch: Batch, attend: Callable[[Layer], Tensor]) -> Tensor:
        """What the model's head is given for the tokens that predict a target."""
        kept = []

        def keep(states: Tensor) -> Tensor:
            kept.append(states[0, batch.predicting])
            return states[:, :1]

        self._forward(batch, attend, keep)
        if not kept:
            raise ValueError(f"{self._args.model!r} does not call its output embeddings")
        return kept[0]

    def log_probabilities(self, states: Tensor) -> Tensor:
        """Through the whole model, on one token, since a model may scale or cap its logits."""
        logits = self._forward(self._one_token, _no_attention, lambda _: states[None])
        return logits[0].float().log_softmax(-1)

    @torch.no_grad()
    def _forward(
        self, batch: Batch, attend: Callable[[Layer], Tensor], to_head: Callable[[Tensor], Tensor]
    ) -> Tensor:
        self._batch, self._attend, self._seeds = batch, attend, count()
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: to_head(inputs[0])):
            out = self._model(batch.ids[None], position_ids=batch.positions[None], use_cache=False)
        logits: Tensor = out.logits
        return logits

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
            *(spec, self._batch, rows[0], rows[1], rows[2]),
            scale=options.get("scaling"),
            softcap=options.get("softcap") or 0.0,
            sinks=None if sinks is None else sinks.float(),
            seed=next(self._seeds),
        )
        return self._attend(layer)[None].to(q.dtype), None
