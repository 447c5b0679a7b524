"""The cache writer's host side. Layers write alike, so a layout is checked and described once."""

from threading import Lock
from typing import Any

from ..core import checks
from ..core.call import Write
from ..core.spec import format_of
from . import fallback, validation
from .device import Device, device_at
from .launch import factor_strides, view_strides

_MAX_LAYOUTS = 256


class Writer:
    """Serves every write that has the layout of the one it was made from."""

    def __init__(self, device: Device, write: Write) -> None:
        self._device = device
        self._format = checks.check_write(write).format
        source = format_of(write.key.dtype)
        self._dtypes = source.name, self._format.name
        self._gap = device.gap
        if not self._gap and not source.cxx_type:
            self._gap = "the cache writer takes bfloat16 and float16"
        self._has_tokens = write.slot_mapping.shape[0] > 0
        self._launches = not self._gap and self._has_tokens and write.key_cache.shape[0] > 0
        if self._launches:
            checks.check_write_alignment(write)
            self._describe(write)

    def _describe(self, write: Write) -> None:
        module = self._device.module
        self._lock = Lock()  # Calls share the parameters.
        self._params = params = module.WriteParams()
        params.tokens = write.slot_mapping.shape[0]
        _, params.kv_heads, params.head_size = write.key.shape
        params.head_size_v = write.value.shape[2]
        cache = params.cache
        cache.pages, cache.page_size = write.key_cache.shape[:2]

        view, factors = (module.View, view_strides), (module.Factors, factor_strides)
        fields: dict[str, tuple[Any, Any, Any]] = {"key": (params, *view), "value": (params, *view)}
        fields |= dict.fromkeys(("k", "v", "k_scales", "v_scales"), (cache, *view))
        if self._format.quantised:
            fields |= dict.fromkeys(("k_scale", "v_scale"), (params, *factors))
        self._fields = [
            (name, owner, kind, strides(tensor))
            for name, (owner, kind, strides) in fields.items()
            if (tensor := write.tensors()[name]) is not None
        ]

    def __call__(self, write: Write, validate: bool | None) -> None:
        device = self._device
        device.raise_fault()
        if validation.wanted(validate, device):
            validation.check_slots(write)
            if self._format.quantised:
                validation.check_scales(k_scale=write.k_scale, v_scale=write.v_scale)
        if self._launches:
            self._launch(write)
        elif self._has_tokens:
            if self._gap:
                device.allow_fallback(self._gap)
                fallback.write(write)
            if not device.capturing():
                validation.check_slots(write)  # No guard has seen them.

    def _launch(self, write: Write) -> None:
        device = self._device
        tensors: dict[str, Any] = write.tensors()
        with self._lock:
            for name, owner, kind, strides in self._fields:
                setattr(owner, name, kind(tensors[name].data_ptr(), *strides))
            self._params.slots = write.slot_mapping.data_ptr()
            device.module.write(self._params, *self._dtypes, device.index, device.stream())


_writers: dict[object, Writer] = {}


def writer_for(write: Write) -> Writer:
    checks.check_rank("key", write.key, "tokens", "KV heads", "head size")
    device = device_at(write.key.device)
    layout = (device, *write.layout())
    writer = _writers.get(layout)
    if writer is None:
        if len(_writers) >= _MAX_LAYOUTS:
            _writers.clear()
        writer = _writers[layout] = Writer(device, write)
    return writer
