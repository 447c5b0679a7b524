"""The cache writer's host side. Layers write alike, so a layout is checked and described once."""

from operator import attrgetter

from ..core import checks
from ..core.call import Write
from ..core.spec import format_of
from . import fallback, params, validation
from .device import Device, device_at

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
            self._params = params.write(device.module, write)
            self._tensors = attrgetter(*device.module.WRITE_TENSORS)

    def __call__(self, write: Write, validate: bool | None) -> None:
        device = self._device
        device.raise_fault()
        if validation.wanted(validate, device):
            validation.check_slots(write)
            if self._format.quantised:
                validation.check_scales(k_scale=write.k_scale, v_scale=write.v_scale)
        if self._launches:
            addresses, stream = params.addresses(self._tensors(write)), device.stream()
            device.module.write(self._params, addresses, *self._dtypes, device.index, stream)
        elif self._has_tokens:
            if self._gap:
                device.allow_fallback(self._gap)
                fallback.write(write)
            if not device.capturing():
                validation.check_slots(write)  # No guard has seen them.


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
