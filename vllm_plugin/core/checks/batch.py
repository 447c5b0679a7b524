"""What a step is planned from."""

import torch
from torch import Tensor

from ..call import Batch
from ..spec import MAX_REQUESTS, AttentionSpec
from .tensors import check_aligned, check_rank, check_shape, check_tensor


def check_batch(spec: AttentionSpec, batch: Batch) -> None:
    check_rank("cu_seqlens_q", batch.cu_seqlens_q, "requests + 1")
    size, place = batch.size, batch.cu_seqlens_q.device
    if not 0 <= size <= MAX_REQUESTS:
        raise ValueError(
            f"cu_seqlens_q has {size + 1} offsets; it must have one more than there are "
            f"requests, which are at most {MAX_REQUESTS}"
        )
    check_tensor("cu_seqlens_q", batch.cu_seqlens_q, (size + 1,), torch.int32, place)
    if spec.block_size is None:
        if batch.cu_seqlens_k is None or batch.seqused_k is not None:
            raise ValueError("keys without a block_table need cu_seqlens_k, and no seqused_k")
        check_tensor("cu_seqlens_k", batch.cu_seqlens_k, (size + 1,), torch.int32, place)
    else:
        if batch.seqused_k is None or batch.cu_seqlens_k is not None:
            raise ValueError("paged keys need seqused_k, and no cu_seqlens_k")
        check_tensor("seqused_k", batch.seqused_k, (size,), torch.int32, place)
    if batch.block_table is not None:
        if spec.block_size is None:
            raise ValueError("block_table is given, but block_size is None")
        check_table(batch.block_table, size, place)
    check_page_limit(batch.page_limit, place)
    if batch.key_counts is not None:
        check_tensor("key_counts", batch.key_counts, (2,), torch.int64, place)
    if batch.skim_counts is not None:
        check_tensor("skim_counts", batch.skim_counts, (4,), torch.int64, place)


def check_table(table: Tensor, requests: int, place: torch.device) -> None:
    check_rank("block_table", table, "requests", "pages per request")
    rows, columns = table.shape
    check_tensor("block_table", table, (max(rows, requests), columns), torch.int32, place)


def check_page_limit(limit: Tensor | None, place: torch.device) -> None:
    if limit is not None:
        check_shape("page_limit", limit, (1,), torch.int32, place)


def check_workspace(workspace: Tensor, size: int, place: torch.device) -> None:
    check_rank("workspace", workspace, "bytes")
    check_tensor("workspace", workspace, (workspace.shape[0],), torch.uint8, place)
    check_aligned("workspace", workspace, 0)
    if workspace.shape[0] < size:
        raise ValueError(
            f"workspace has {workspace.shape[0]} bytes, and this step needs {size}; "
            "size it with workspace_bytes"
        )
