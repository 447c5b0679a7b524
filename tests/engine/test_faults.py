"""A fault that a simulated kernel records keeps that step's output, and all later, from clients."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vllm_plugin import IndexFault, write_kv_cache

from . import jobs, models

BAD = 1 << 30


def write_to(slot):
    rows, cache = torch.zeros(1, 1, 64).bfloat16(), torch.zeros(1, 16, 1, 64).bfloat16()
    write_kv_cache(rows, rows, cache, cache.clone(), torch.tensor([slot]))


def tokens_that_leave(folder):
    from vllm import SamplingParams

    from tests import simulator

    run, options = jobs.Run(), dict(dtype="bfloat16", variables={"QUIRE_NO_FALLBACK": "1"})
    with simulator.installed("hopper"), jobs.engine(folder, run, **options) as llm:
        core, (builder,) = llm.llm_engine, jobs.builders(llm)
        build = builder.build

        def spoil(prefix, step):
            step.block_table_tensor[0, 0] = BAD
            return build(prefix, step)

        greedy = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
        core.add_request("a", {"prompt_token_ids": models.prompts(20)[0]}, greedy)
        (first,) = core.step()
        with mock.patch.object(builder, "build", spoil), pytest.raises(IndexFault, match=str(BAD)):
            core.step()
        core.add_request("b", {"prompt_token_ids": [5, 6]}, greedy)
        with pytest.raises(IndexFault, match=str(BAD)):
            core.step()
    return len(first.outputs[0].token_ids), run.log[-1]


def test_a_bad_id_in_the_last_step_is_an_error_and_no_later_step_answers(on_cpu, saved):
    tokens, line = on_cpu(tokens_that_leave, saved("llama")[0])
    assert tokens == 1
    assert f"stops the engine, as a kernel met a fault: block_table[0, 0] is {BAD}" in line


def overlapped(pipelined):
    """As on a GPU: the fault appears while the output is awaited, and the next step is launched."""
    from vllm.v1.outputs import AsyncModelRunnerOutput

    from tests import simulator
    from vllm_plugin.engine.faults import FaultWatch

    def finish():
        write_to(BAD)
        write_to(0)

    with simulator.installed("hopper") as device:
        watch = FaultWatch(device)
        if pipelined:
            output = watch.checked("no tokens", SimpleNamespace(synchronize=finish))
        else:
            output = watch.checked(mock.Mock(AsyncModelRunnerOutput, get_output=finish), None)
        try:
            output.get_output()
        finally:
            watch.close()


@pytest.mark.parametrize("pipelined", [False, True], ids=["tokens", "earlier-stage"])
def test_the_next_step_cannot_take_the_fault_of_an_awaited_output(on_cpu, pipelined):
    with pytest.raises(IndexFault, match=str(BAD)):
        on_cpu(overlapped, pipelined)


def fault_on_second_rank(worker):
    from tests import simulator

    if worker.rank == 1:
        with simulator.installed("hopper") as worker.fault_watch.device:
            write_to(BAD)


def generate_then_fault(folder, prompts, **options):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    with jobs.engine(folder, jobs.Run(), **options) as llm:
        results = [*map(jobs.result, llm.generate(inputs, greedy, use_tqdm=False))]
        llm.collective_rpc(fault_on_second_rank)
        with pytest.raises(RuntimeError, match=f"slot_mapping.0. is {BAD}"):
            llm.generate(inputs, SamplingParams(max_tokens=1), use_tqdm=False)
    return results


def test_spawned_tensor_parallel_workers_answer_until_any_rank_has_a_fault(alone, saved):
    folder, model = saved("mistral-window")
    prompts = models.prompts(70, 9)
    variables = {
        "VLLM_ATTENTION_BACKEND": " quire",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    results = alone(variables, generate_then_fault, folder, prompts, tensor_parallel_size=2)
    models.assert_greedy(model, prompts, results)


def warm_up_again(folder):
    """As elastic expert parallelism does, once with nothing pending and once with a fault."""
    with jobs.engine(folder, jobs.Run()) as llm:
        worker = jobs.worker(llm)
        llm.generate({"prompt_token_ids": [5, 6]}, use_tqdm=False)
        before = worker.quire_counts()
        worker.compile_or_warm_up_model()
        after = worker.quire_counts()

        guard = mock.Mock()
        guard.raise_fault.side_effect = [IndexFault("block_id", 0, 0, BAD), None, None]
        with mock.patch("vllm_plugin.engine.faults.GUARDS", [guard]):
            with pytest.raises(IndexFault, match=str(BAD)):
                worker.compile_or_warm_up_model()
            with pytest.raises(IndexFault, match=str(BAD)):
                llm.generate({"prompt_token_ids": [5, 6]}, use_tqdm=False)
    return before, after


def test_warming_up_again_keeps_the_counts_and_a_pending_fault(on_cpu, saved):
    before, after = on_cpu(warm_up_again, saved("llama")[0])
    assert before == after and before["fallback_calls"] > 0
