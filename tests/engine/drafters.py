"""Seeded models with drafters, and what those must propose.

Verification hides a drafter's mistakes, so the drafts themselves are recorded and judged. Each
drafter is a copy of its model's last layer. Transformers can therefore run it, as that model with
the first layer silenced, and since the first layer is quiet, many drafts are accepted.
"""

from copy import deepcopy
from dataclasses import dataclass
from unittest import mock

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from . import jobs, models

DRAFTS, MASK = 3, 3  # How many a step has, and the token that stands for each in DFlash.
ONE_MORE = dict(num_nextn_predict_layers=1)
STYLES = {
    "eagle": models.like(hf.LlamaConfig),
    "dflash": models.like(hf.Qwen3Config, head_dim=128),
    # With no experts, whose kernels vLLM would compile at start-up.
    "hybrid-mtp": models.like(
        hf.Qwen3_5TextConfig,
        hidden_size=256,
        head_dim=256,
        initializer_range=0.07,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=8,
        linear_num_value_heads=16,
        mtp_num_hidden_layers=1,
    ),
    "latent-mtp": models.like(hf.DeepseekV3Config, ["head_dim"], **models.WIDE | ONE_MORE),
    "sparse-mtp": models.like(hf.GlmMoeDsaConfig, ["head_dim"], **models.WIDE | ONE_MORE),
}


@dataclass
class Draft:
    context: list[int]  # The prompt, and the tokens that had been sampled.
    tokens: list[int]
    replayed: bool  # Whether a full CUDA graph took part.


def _with_first_layer_at(volume, model):
    model = deepcopy(model)
    for name, weight in model.model.layers[0].named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight.data *= volume
    return model


class Pair:
    """Saves a model and its drafter. `options` are those that an engine needs for them."""

    def __init__(self, style, folder):
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(STYLES[style](), attn_implementation="eager")
        # Some drafters normalise their input and some do not, so it is normal already.
        table = model.get_input_embeddings().weight.data.normal_()
        table /= table.square().mean(1, keepdim=True).sqrt()
        self.style, self.folder = style, folder / "model"
        self.model = _with_first_layer_at(0.1, model.eval())
        self.drafter = _with_first_layer_at(0, model)
        self.model.save_pretrained(self.folder)

        speculation = dict(method=style.split("-")[-1], num_speculative_tokens=DRAFTS)
        if speculation["method"] == "mtp":
            path = self.folder / "model.safetensors"
            save_file(load_file(path) | self._weights(), path)
        else:
            own = speculation["model"] = str(folder / "drafter")
            self._config().save_pretrained(own)
            save_file(self._weights(), f"{own}/model.safetensors")
        self.options = dict(speculative_config=speculation)

    def _config(self):
        if self.style == "eagle":
            config = models.like(hf.LlamaConfig, num_hidden_layers=1)()
            config.architectures = ["LlamaForCausalLM"]
        else:
            config = models.like(hf.Qwen3Config, head_dim=128, num_hidden_layers=1)()
            config.architectures = ["DFlashDraftModel"]
            config.dflash_config = dict(mask_token_id=MASK, target_layer_ids=[0])
        return config

    def _weights(self):
        """Under the names of published drafters."""
        inner = self.model.model
        layer = {k.removesuffix(".weight"): v for k, v in inner.layers[-1].state_dict().items()}
        norm, size = inner.norm.weight, self.model.config.hidden_size
        embedding_only = torch.eye(size, 2 * size)  # It is joined with the model's hidden state.

        def under(prefix, weights):
            return {f"{prefix}.{name}": weight for name, weight in weights.items()}

        if self.style == "eagle":
            del layer["input_layernorm"]
            weights = under("layers.0", layer) | dict(fc=embedding_only)
        elif self.style == "dflash":
            weights = under("layers.0", layer)
            weights |= dict(fc=torch.eye(size), hidden_norm=norm, norm=norm)
        elif self.style == "hybrid-mtp":
            norms = dict.fromkeys(("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"), norm)
            weights = under("mtp", under("layers.0", layer) | norms | dict(fc=embedding_only))
        else:
            layer |= dict(enorm=norm, hnorm=norm, eh_proj=embedding_only)
            layer |= dict(embed_tokens=inner.embed_tokens.weight)
            layer |= under("shared_head", dict(norm=norm, head=self.model.lm_head.weight))
            weights = under(f"model.layers.{len(inner.layers)}", layer)
        return {
            name if name.endswith(".bias") else f"{name}.weight": weight.detach().clone()
            for name, weight in weights.items()
        }

    @torch.no_grad()
    def _logits(self, draft, causal):
        embed, options = self.model.get_input_embeddings(), dict(use_cache=False)
        if self.style == "dflash":
            known = torch.tensor([draft.context[:-1]])
            states = self.model(known, output_hidden_states=True, **options).hidden_states[1]
            block = embed(torch.tensor([[draft.context[-1], *[MASK] * DRAFTS]]))
            inputs = torch.cat([states, block], 1)
            if not causal:
                options["attention_mask"] = torch.zeros(1, 1, inputs.shape[1], inputs.shape[1])
        else:  # Such a drafter is one token ahead of its model, and never sees the first.
            inputs = embed(torch.tensor([draft.context[1:] + draft.tokens[:-1]]))
            if self.style in ("latent-mtp", "sparse-mtp"):
                inputs[0, 0] = 0
        return self.drafter(inputs_embeds=inputs, **options).logits[0, -DRAFTS:]

    def regrets(self, drafts, causal=False):
        """(drafts, DRAFTS): how far each token's logit lies below the best, in float32."""
        logits = torch.stack([self._logits(draft, causal) for draft in drafts])
        tokens = torch.tensor([draft.tokens for draft in drafts])
        return logits.amax(-1) - logits.take_along_dim(tokens[..., None], -1)[..., 0]


def generate(folder, prompts, tokens=24, **options):
    """The run, with one round of greedy continuations, and the drafts made on the way."""
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    run, proposals, replay = jobs.Run(), [], CudaGraphManager.run_fullgraph
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    with jobs.engine(folder, run, **options) as llm:
        speculator = jobs.worker(llm).model_runner.speculator
        propose = speculator.propose

        def record(batch, metadata, slots, states, more_states, sampled, rejected, *args, **kwargs):
            with mock.patch.object(CudaGraphManager, "run_fullgraph", autospec=True) as replays:
                replays.side_effect = replay
                drafts = propose(
                    batch, metadata, slots, states, more_states, sampled, rejected, *args, **kwargs
                )
            # Copies on the device, so that recording does not make the step wait.
            rows = slice(batch.num_reqs)
            known = (batch.seq_lens[rows] - rejected[rows] + 1) * (sampled[rows] > 0)
            if kwargs["num_speculative_tokens"]:  # vLLM asks for none that it could not use.
                proposals.append(([*batch.req_ids], known, drafts[rows].clone(), replays.called))
            return drafts

        with mock.patch.object(speculator, "propose", record):
            outputs = llm.generate(
                [{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False
            )
        run.rounds.append([jobs.result(output) for output in outputs])
        texts = {x.request_id: [*x.prompt_token_ids, *x.outputs[0].token_ids] for x in outputs}
        found = []
        for names, known, drafts, replayed in proposals:
            for name, length, draft in zip(names, known.tolist(), drafts.tolist(), strict=True):
                text = texts[name.split("-")[0]]  # vLLM adds a random suffix.
                if 0 < length < len(text):  # Neither amid the prompt nor past the last token.
                    found.append(Draft(text[:length], draft, replayed))
    return run, found
