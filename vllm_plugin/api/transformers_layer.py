"""`attn_implementation="quire"` in transformers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from . import rectangular
from .gradients import refusing_gradients
from .transformers_mask import Mask, make_mask, read_mask
from .transformers_packing import Rows, layer_call, number_documents, refuse

# Models pass a layer every argument of their own `forward`. These do not bear on attention, or
# only say again what the tensors do. Any other may, so it is refused.
_IRRELEVANT = frozenset(
    {
        *("cache_position", "deterministic", "labels", "logits_to_keep", "max_length_k"),
        *("max_length_q", "num_items_in_batch", "output_hidden_states", "output_router_logits"),
        *("return_dict", "seq_idx", "shift_labels", "token_type_ids", "use_cache"),
    }
)


def register_transformers() -> None:
    """Let transformers' models be loaded with `attn_implementation="quire"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    # Both read a mask's values on the host, which a compiled graph cannot.
    uncompiled: Any = torch.compiler.disable
    AttentionInterface.register("quire", uncompiled(attention))
    AttentionMaskInterface.register("quire", uncompiled(make_mask))


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, head size), and returns tokens before heads.

    A mask alone says what is visible, as in transformers' eager attention. `is_causal` and
    `sliding_window` say it for a layer that has none. Packed documents are kept apart besides.
    """
    offsets = {"cu_seq_lens_q": cu_seq_lens_q, "cu_seq_lens_k": cu_seq_lens_k}
    if dropout:
        raise NotImplementedError(f"Quire does not support dropout ({dropout}); call model.eval()")
    for name, given in (others | offsets if attention_mask is None else others).items():
        if given is not None and given is not False and name not in _IRRELEVANT:
            raise NotImplementedError(f'attn_implementation="quire" does not support {name}')

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    checks.check_tokens("q", max(q.shape[0], k.shape[0]) * q.shape[1])
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    rectangular.check_inputs(q, ("key", "value"), k, v)
    if k.shape[0] != q.shape[0]:
        batch = max(q.shape[0], k.shape[0])  # Learned queries come once for the whole batch.
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    arguments: dict[str, Any] = dict(softmax_scale=scaling, softcap=softcap or 0.0, s_aux=s_aux)
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    marks = {"position_ids": position_ids, "seq_idx": others.get("seq_idx"), **offsets}
    call = partial(layer_call, marks, causal, attention_mask)
    with torch.no_grad():
        if attention_mask is None:
            rows = Rows.of(None, q.shape[0], q.shape[1], 0, 0)
            if number_documents(call(), rows, k.shape[1]) is not None:
                refuse("the model makes no mask")
            side = -1 if sliding_window is None else sliding_window - 1
            arguments |= dict(causal=causal, window_size=(side, side))
            out, _ = rectangular.attend_rows(q, k, v, **arguments)
        else:
            if not isinstance(attention_mask, Mask):
                attention_mask = read_mask(attention_mask, q, k, call())
            out = attention_mask.attend(q, k, v, call, **arguments)
    return refusing_gradients(out, query, key, value, s_aux), None
