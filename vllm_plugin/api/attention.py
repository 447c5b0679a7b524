"""Plan once per step, then run once per layer."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..catalog.selection import LONG_QUERY
from ..core import checks, scalars, views
from ..core.call import Batch, Call
from ..core.skimming import Choice
from ..core.spec import FP8_DTYPES, MAX_LENGTH, MAX_REQUESTS, AttentionSpec
from ..runtime import fallback, schedule, validation
from ..runtime.device import Device, device_at
from ..runtime.launch import Launcher, Step, launcher_for
from .workspace import History, history_of


@dataclass(slots=True, repr=False)
class Plan:
    """How one step's work is dealt out. Print it to see; use it on one stream at a time."""

    spec: AttentionSpec
    batch: Batch
    device: Device
    launcher: Launcher
    step: Step | None = None  # None under the fallback.
    sums: Tensor | None = None
    history: History | None = None  # Of the caller's workspace.

    @property
    def launches(self) -> bool:
        return not self.launcher.gap and self.batch.size > 0

    def __str__(self) -> str:
        """This waits for the device."""
        if self.launcher.gap:
            return f"PyTorch serves every request: {self.launcher.gap}"
        lines = schedule.describe(self.launcher, self.step) if self.step else ()
        return "\n".join(lines) or "no request has a query"


def workspace_bytes(spec: AttentionSpec, max_requests: int, device: torch.device) -> int:
    """The size of a workspace that fits any step of up to `max_requests` requests."""
    max_requests = scalars.count("max_requests", max_requests, MAX_REQUESTS)
    target = device_at(torch.empty(0, device=device).device)
    launchers = (launcher_for(target, spec, n, 0) for n in range(1, LONG_QUERY + 1))
    return max(each.workspace_bytes(max_requests) for each in launchers)


def plan_attention(
    spec: AttentionSpec,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    *,
    seqused_k: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int = 0,
    sm_margin: int = 0,
    workspace: Tensor | None = None,
    page_limit: Tensor | None = None,
    key_counts: Tensor | None = None,
    skim_counts: Tensor | None = None,
) -> Plan:
    """Plan a step on the device, without waiting for it.

    Given the step's `block_table`, the plan reads the pages that requests begin with in common
    only once. A CUDA graph that captured `run_attention` follows any later plan made in the same
    `workspace` (uint8, of `workspace_bytes`) with the same spec, `max_seqlen_q` and
    `sm_margin`, and no more requests.

    Each planning on the kernels adds to `key_counts`, two int64: the keys that the requests see,
    and those that are read for them. Each layer that skims adds to `skim_counts`, four int64: the
    keys that skimmed prompts see and read, then the same of decodes, for each token and KV head.
    """
    batch = Batch(
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        seqused_k=seqused_k,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
        page_limit=page_limit,
        key_counts=key_counts,
        skim_counts=skim_counts,
    )
    num_splits = scalars.count("num_splits", num_splits)
    plan = prepare(spec, batch, sm_margin)
    launcher = plan.launcher
    if not plan.launches:
        return plan
    size = launcher.workspace_bytes(batch.size)
    if workspace is None:
        workspace = torch.empty(size, dtype=torch.uint8, device=cu_seqlens_q.device)
    else:
        checks.check_workspace(workspace, size, cu_seqlens_q.device)
        plan.history = history_of(workspace)
        plan.history.admit(batch)
    # The header comes first, so that every launcher finds it. The lists grow with the batch.
    lists_at = launcher.header_bytes + launcher.sums_bytes
    plan.sums = workspace[launcher.header_bytes : lists_at]
    plan.step = launcher.plan(batch, num_splits, workspace, lists_at)
    return plan


def renew(plan: Plan) -> None:
    """Plan again from the same tensors, which hold other values now and need no more checks."""
    plan.device.raise_fault()
    if plan.step:
        plan.launcher.replan(plan.step)


def prepare(spec: AttentionSpec, batch: Batch, sm_margin: int) -> Plan:
    """Check a step and choose its kernels. The schedule is still to be made."""
    checks.check_batch(spec, batch)
    batch.max_seqlen_q = scalars.count("max_seqlen_q", batch.max_seqlen_q, MAX_LENGTH)
    if spec.sparse and batch.max_seqlen_q > 1:
        raise ValueError(
            f"max_seqlen_q is {batch.max_seqlen_q}; in a sparse layer each query has its own "
            "list of slots, so it is a request of its own"
        )
    sm_margin = scalars.count("sm_margin", sm_margin)
    device = device_at(batch.cu_seqlens_q.device)
    device.raise_fault()
    return Plan(spec, batch, device, launcher_for(device, spec, batch.max_seqlen_q, sm_margin))


def run_attention(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_v: Tensor | None = None,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    alibi_sqrt: bool = False,
    key_ranges: Tensor | None = None,
    sinks: Tensor | None = None,
    output_scale: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    block_scales: tuple[Tensor, ...] | None = None,
    validate: bool | None = None,
    seed: int = 0,
    choices: list[Choice] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attend for one layer. Returns the output, and the LSE if the plan's spec asks for it.

    `key_ranges` is int32 (tokens, 2, 2): two ranges [begin, end) for each query, outside which it
    sees no key. With `output_scale`, the output is E4M3 and holds the result over that scale.

    Over a skim cache, each layer should have a `seed` of its own. A list given as `choices` gains
    what was skimmed, which waits for the device.
    """
    spec, batch, device = plan.spec, plan.batch, plan.device
    format = spec.format
    device.raise_fault()
    checks.check_rank("q", q, "tokens", "heads", "head size")
    tokens, quantised_q = q.shape[0], q.dtype in FP8_DTYPES
    checks.check_tokens("q", tokens)
    if out is None or quantised_q:  # What is allocated is then no larger than the spec allows.
        checks.check_shape("q", q, (tokens, spec.num_heads, spec.head_size), q.dtype, q.device)
    if quantised_q:
        q = q.to(spec.dtype)  # Exact.
        q_v = q_v.to(spec.dtype) if isinstance(q_v, Tensor) and q_v.dtype in FP8_DTYPES else q_v
    if out is None:
        dtype = q.dtype if output_scale is None else torch.float8_e4m3fn
        out = q.new_empty((tokens, spec.num_heads, spec.head_size_v), dtype=dtype)
    elif isinstance(out, Tensor) and out.data_ptr() == q.data_ptr() and out.stride() == q.stride():
        # Several blocks may read a query, and one may write its row before another has begun.
        q = q.clone()
    if softmax_scale is None:
        softmax_scale = spec.depth**-0.5
    softcap = scalars.real("softcap", softcap)
    call = Call(
        q=q,
        q_v=q_v,
        k=k,
        v=v,
        out=out,
        lse=q.new_empty((spec.num_heads, tokens), dtype=torch.float32) if spec.lse else None,
        block_table=block_table,
        block_scales=views.named(block_scales, k, format.name),
        softmax_scale=scalars.real("softmax_scale", softmax_scale),
        softcap=0.0 if softcap < 0 else softcap,
        alibi_slopes=alibi_slopes,
        alibi_sqrt=bool(alibi_sqrt),
        key_ranges=key_ranges,
        sinks=sinks,
        output_scale=output_scale,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        seed=scalars.count("seed", seed),
    )
    layout = [batch.size, quantised_q, *call.layout()]
    params, guard = plan.launcher.recall(layout)
    if guard is None:
        checks.check_call(spec, batch, call)
        guard = checks.OutputGuard(call)
    guard.check(call)
    # vLLM passes a layer's scales whatever its cache holds.
    if not quantised_q:
        call.q_descale = None
    if not format.quantised or format.latent:
        call.k_descale = call.v_descale = None

    validating = validation.wanted(validate, device)
    if validating:
        _validate(plan, call)
        validation.check_scales(
            output_scale=output_scale,
            q_descale=call.q_descale,
            k_descale=call.k_descale,
            v_descale=call.v_descale,
        )
    if plan.launcher.gap:
        device.allow_fallback(plan.launcher.gap)
        fallback.attend(spec, batch, call, validation.read_requests(spec, batch, call), choices)
    elif tokens and batch.size and k.shape[0] and (block_table is None or block_table.shape[1]):
        assert plan.step is not None and plan.sums is not None
        if params is None:
            checks.check_call_alignment(call)
            params = plan.launcher.describe(call, batch.size, layout, guard)
        if plan.history and not plan.step.shares and device.capturing():
            plan.history.unshared_requests = max(plan.history.unshared_requests, batch.size)
        plan.launcher.run(params, call, batch, plan.step, plan.sums)
        if choices is not None:
            choices.extend(schedule.read_choices(plan.launcher, plan.step, plan.sums))
        if validating:  # Only the kernels can tell that the plan is stale.
            device.synchronize()
            device.raise_fault()
    else:
        _attend_to_nothing(plan, call)
    return out, call.lse


def _validate(plan: Plan, call: Call) -> None:
    try:
        requests = validation.read_requests(plan.spec, plan.batch, call)
        validation.check_block_scales(plan.spec.format, requests, call)
    finally:
        # The plan kernel has run by now. If it met the same fault, report that only once.
        plan.device.raise_fault()


def _attend_to_nothing(plan: Plan, call: Call) -> None:
    """Answer a call with an empty tensor, which has no address to give a kernel."""
    if plan.batch.size and not plan.device.capturing():
        _validate(plan, call)  # No guard will see the lengths.
    call.out.zero_()
    if call.lse is not None:
        call.lse.fill_(-math.inf)
        if call.sinks is not None:
            rows = torch.arange(call.q.shape[0], device=call.q.device)
            real = rows < plan.batch.cu_seqlens_q[-1]
            call.lse.copy_(torch.where(real, call.sinks[:, None], call.lse))
