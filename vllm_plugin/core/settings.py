"""The environment variables that Quire reads."""

import math
import os

TIERS = ("hopper", "portable", "torch")

_SWITCH = {"1": True, "true": True, "yes": True, "on": True}
_SWITCH |= {"0": False, "false": False, "no": False, "off": False}


def switch(name: str, default: bool = False) -> bool:
    text = os.environ.get(name, "")
    if not text.strip():
        return default
    try:
        return _SWITCH[text.strip().lower()]
    except KeyError:
        raise ValueError(f"{name} is {text!r}; it must be 1 or 0") from None


def best_tier() -> str:
    """The highest tier that may be used."""
    text = os.environ.get("QUIRE_TIER", "")
    tier = text.strip().lower() or TIERS[0]
    if tier not in TIERS:
        raise ValueError(f"QUIRE_TIER is {text!r}; it must be one of {', '.join(TIERS)}")
    return tier


def skim_scale() -> float:
    """What skimming's thresholds are multiplied by. 0 reads everything."""
    text = os.environ.get("QUIRE_SKIM", "")
    try:
        scale = float(text.strip() or 1)
    except ValueError:
        scale = math.nan
    if not 0 <= scale < math.inf:
        raise ValueError(
            f"QUIRE_SKIM is {text!r}; it must be a number such as 0.5, and not negative"
        )
    return scale
