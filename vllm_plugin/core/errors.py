"""The errors that a caller may want to catch."""

# By the names in csrc/base/fault.h. Only validation finds the last.
FAULT_MESSAGES = {
    "block_id": "block_table[{request}, {position}] is {value}, which is no page of the cache",
    "kv_length": "request {request} has {value} keys, which is negative or more than it has "
    "room for",
    "cu_seqlens_q": "cu_seqlens_q[{position}] is {value}: offsets must ascend from 0 and stay "
    "within q (request {request})",
    "cu_seqlens_k": "cu_seqlens_k[{position}] is {value}: offsets must ascend from 0 and stay "
    "within k (request {request})",
    "query_length": "request {request} has {value} queries, more than max_seqlen_q",
    "slot": "{slot} is {value}, which is neither a slot of the cache nor -1",
    "plan": "the plan or scheduler_metadata was made for another kind of call, or for other "
    "lengths or pages (request {request})",
    "block_scale": "key {position} of request {request} has the block scale byte {value:#04x}, "
    "which is signed or NaN",
}


class IndexFault(ValueError):
    """An index, length or stored scale had a value that cannot be used.

    `request` and `position` are -1 where they do not apply.
    """

    def __init__(self, kind: str, request: int, position: int, value: int) -> None:
        super().__init__(kind, request, position, value)
        self.kind, self.request, self.position, self.value = kind, request, position, value

    def __str__(self) -> str:
        listed = self.kind == "slot" and self.request >= 0  # In a sparse layer's table.
        slot = f"block_table[{self.request}, " if listed else "slot_mapping["
        return FAULT_MESSAGES[self.kind].format(**vars(self), slot=f"{slot}{self.position}]")


class FallbackError(RuntimeError):
    """No compiled kernel covers a call, and PyTorch may not take it over."""
