"""The call of the model that a layer belongs to.

Many models, BERT's family among them, hand `position_ids` to neither their mask nor their layers,
and transformers has no hook that sees them. The stack does, and reading it patches nothing.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class ModelCall:
    model: Any  # None for a layer that is called alone.
    arguments: dict[str, Any]
    cache: Any = None  # The caller's, or the one that the model made.

    def setting(self, name: str) -> Any:
        return getattr(getattr(self.model, "config", None), name, None)

    def mixes_outside_attention(self) -> bool:
        """Whether a convolution or a recurrence carries one token's state to the next."""
        return self.model is not None and (
            any("linear" in kind for kind in self.setting("layer_types") or ())
            or any(isinstance(module, nn.Conv1d) for module in self.model.modules())
        )


def model_call() -> ModelCall:
    """Of the innermost model: the text's positions do not bear on a vision tower."""
    from transformers import Cache, PreTrainedModel

    call, frame = ModelCall(None, {}), inspect.currentframe()
    while frame := frame and frame.f_back:
        if "self" not in frame.f_code.co_varnames:
            continue
        names = frame.f_locals
        model = names.get("self")
        if call.model is not None and model is not call.model:
            break
        if isinstance(model, PreTrainedModel):
            cache = next((x for x in names.values() if isinstance(x, Cache)), call.cache)
            if "args" in names and "kwargs" in names:  # `forward` itself may have changed them.
                given = zip(
                    inspect.signature(model.forward).parameters, names["args"], strict=False
                )
                return ModelCall(model, dict(given) | names["kwargs"], cache)
            if call.model is None:
                call = ModelCall(model, dict(names) | names.get("kwargs", {}), cache)
    return call
