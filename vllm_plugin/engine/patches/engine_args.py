"""Honour the variable, which vLLM itself no longer reads. An explicit backend wins.

vLLM calls no plugin between parsing its arguments and making a config of them.
"""

import os
from functools import wraps
from typing import Any

from ...core.formats import CUSTOM_FORMATS
from .. import NAME, VARIABLE, compatibility, logger, selection


def apply() -> None:
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @wraps(create)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        variable, named = os.environ.get(VARIABLE), getattr(self, "attention_backend", None)
        configured = getattr(getattr(self, "attention_config", None), "backend", None)
        if selection.is_quire(variable) or selection.is_auto(variable):
            envs.environment_variables.setdefault(VARIABLE, lambda: os.environ.get(VARIABLE))
        backend = named or configured or variable
        if selection.is_auto(backend) and not configured:
            self.attention_backend = named = None
            backend = NAME if _offer(self) else None
        if selection.is_quire(backend):
            _prepare()
            if not (named or configured):
                self.attention_backend = selection.member()
        config = create(self, *args, **kwargs)
        if selection.selected(config):
            with compatibility.naming_what_is_gone():
                from .. import drafters
                from . import serve_http

                serve_http.apply()
                drafters.choose_backend(config)
            _pass_variables_to_workers()
        elif (name := getattr(self, "kv_cache_dtype", None)) in CUSTOM_FORMATS:
            raise ValueError(
                f"only Quire reads the {name} cache: add --attention-backend {NAME}, "
                "or choose another --kv-cache-dtype"
            )
        return config

    EngineArgs.create_engine_config = create_engine_config  # type: ignore[method-assign]


def _offer(args: Any) -> bool:
    from .. import auto

    choice = auto.choose(args)
    try:
        from . import metrics_route

        metrics_route.show(choice)
    except Exception as error:  # vLLM may well start without it.
        logger.warning("/metrics will not show this choice: %s", error)
    return choice.quire


def _pass_variables_to_workers() -> None:
    """Local workers inherit every variable, and Ray's only those that vLLM is told to copy."""
    name = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    prefixes = [*os.environ.get(name, "").split(","), "QUIRE_"]
    os.environ[name] = ",".join(dict.fromkeys(filter(None, prefixes)))


def _prepare() -> None:
    compatibility.check_vllm()
    selection.check_platform()
    if compatibility.vllm_age() > 0:
        logger.warning("%s", compatibility.untested())
    with compatibility.naming_what_is_gone():
        from . import models

        models.before_configuring()
