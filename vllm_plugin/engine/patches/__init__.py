"""Every change that Quire makes to vLLM's own objects. Each file says why it has no better way."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def after(owner: Any, method: str, then: Callable[[Any, Any], None]) -> None:
    """Follow each call of a class's method with `then(self, result)`."""
    original = getattr(owner, method)

    @wraps(original)
    def patched(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        then(self, result)
        return result

    setattr(owner, method, patched)
