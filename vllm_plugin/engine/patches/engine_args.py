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
        chosen = getattr(self, "attention_backend", None) or getattr(
            getattr(self, "attention_config", None), "backend", None
        )
        variable = os.environ.get(VARIABLE)
        if selection.is_quire(chosen or variable):
            _prepare()
            if chosen is None:
                self.attention_backend = selection.member()
        if selection.is_quire(variable):
            envs.environment_variables.setdefault(VARIABLE, lambda: os.environ.get(VARIABLE))
        config = create(self, *args, **kwargs)
        if selection.selected(config):
            with compatibility.naming_what_is_gone():
                from .. import drafters
                from . import serve_http

                serve_http.apply()
                drafters.choose_backend(config)
        elif (name := getattr(self, "kv_cache_dtype", None)) in CUSTOM_FORMATS:
            raise ValueError(
                f"only Quire reads the {name} cache: add --attention-backend {NAME}, "
                "or choose another --kv-cache-dtype"
            )
        return config

    EngineArgs.create_engine_config = create_engine_config  # type: ignore[method-assign]


def _prepare() -> None:
    compatibility.check_vllm()
    selection.check_platform()
    if compatibility.vllm_age() > 0:
        logger.warning("%s", compatibility.untested())
    with compatibility.naming_what_is_gone():
        from . import models

        models.before_configuring()
