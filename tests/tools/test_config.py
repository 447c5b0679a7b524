"""`quire config`, and the command line around it."""

import json
import shlex
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from vllm_plugin.catalog.config_file import PRESETS, load
from vllm_plugin.catalog.selection import Kernel
from vllm_plugin.catalog.variants import DecodeVariant, LatentVariant, PrefillVariant
from vllm_plugin.runtime import device
from vllm_plugin.tools import main, model, rebuild


def hf(model_type, architecture, **fields):
    return dict(model_type=model_type, architectures=[architecture], num_hidden_layers=2) | fields


LLAMA = hf(
    "llama", "LlamaForCausalLM", num_attention_heads=64, num_key_value_heads=4, hidden_size=8192
)
GEMMA3 = hf("gemma3", "Gemma3ForConditionalGeneration", text_config={"num_hidden_layers": 2})
GEMMA4 = hf("gemma4_text", "Gemma4ForCausalLM")
GEMMA4_IMAGES = hf(
    "gemma4",
    "Gemma4ForConditionalGeneration",
    text_config={"num_hidden_layers": 2, "use_bidirectional_attention": "vision"},
    vision_config={"num_hidden_layers": 1},
)
RNJ1 = hf(
    "llama",
    "Rnj1ForCausalLM",
    layer_types=["chunked_attention", "full_attention"],
    sliding_window=64,
    query_pre_attn_scalar=128,
    hidden_activation="gelu_pytorch_tanh",
    final_logit_softcapping=None,
)
NOT_LATENT = dict(num_hidden_layers=2, qk_nope_head_dim=0, qk_rope_head_dim=0, kv_lora_rank=0)
HYBRID = hf("qwen3_5_text", "Qwen3_5ForCausalLM", num_hidden_layers=4, mtp_num_hidden_layers=1)
DEEPSEEK = hf("deepseek_v3", "DeepseekV3ForCausalLM")
GLM_SPARSE = hf("glm_moe_dsa", "GlmMoeDsaForCausalLM", hidden_size=2048)
FP8_WEIGHTS = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
FP8_CACHE = dict(
    quant_method="compressed-tensors",
    format="float-quantized",
    config_groups={},
    kv_cache_scheme=dict(num_bits=8, type="float", strategy="tensor", symmetric=True),
)


@pytest.fixture(scope="module")
def child():
    """One process for all tests, as importing vLLM takes longer than all else."""
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    with model._child() as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_NO_USAGE_STATS", "1")
            patch.setenv("VLLM_HOST_IP", "127.0.0.1")
            patch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
            patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
            pool.submit(int).result()
        yield pool


def forget_choices():
    from vllm.v1.attention.selector import _cached_get_attn_backend

    _cached_get_attn_backend.cache_clear()


@pytest.fixture
def save(child, tmp_path, monkeypatch):
    """Saves a config as a model's folder, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model, "_child", lambda: nullcontext(child))

    def save(config, name="model"):
        child.submit(forget_choices).result()
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return str(tmp_path / name)

    return save


@pytest.fixture
def configure(save, monkeypatch, capsys):
    """Run `quire config --json` on a build that has no kernels until a test gives it some."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "extension", lambda: None)

    def run(config, *options):
        status = main(["config", "--json", save(config), *options])
        output = capsys.readouterr()
        return SimpleNamespace(status=status, error=output.err, **json.loads(output.out or "{}"))

    return run


def lines(text):
    """Config lines, from a shorthand with T and F."""
    return text.replace("T", "true").replace("F", "false").split()


@pytest.mark.parametrize(
    ("config", "options", "prefill", "decode", "dtypes"),
    [
        (LLAMA, "", "128,T,T,F,F,F,F", "16,128,64,T,F,F", "bf16"),
        (LLAMA, "-tp 8 --block-size 16", "128,T,T,F,F,F,T", "8,128,16,T,F,F", "bf16"),
        (
            LLAMA | {"torch_dtype": "float16"},
            "--kv-cache-dtype FP8",
            "128,T,T,F,F,F,F",
            "16,128,64,T,F,F",
            "fp16:fp8_e4m3",
        ),
        (
            LLAMA,
            "--enable-sleep-mode --enable-cumem-allocator",
            "128,T,T,F,F,F,F",
            "16,128,64,T,F,F",
            "bf16",
        ),
        (LLAMA, "--dtype half -pp 2 --port 9", "128,T,T,F,F,F,F", "16,128,64,T,F,F", "fp16"),
        (
            LLAMA | {"quantization_config": FP8_WEIGHTS},
            "",
            "128,T,T,F,F,F,F",
            "16,128,64,T,F,F",
            "bf16",
        ),
        (
            LLAMA | {"quantization_config": FP8_CACHE},
            "",
            "128,T,T,F,F,F,F",
            "16,128,64,T,F,F",
            "bf16:fp8_e4m3",
        ),
        (LLAMA, "--kv-cache-dtype skim", "128,T,T,F,F,F,F", "16,128,64,T,F,F", "bf16:skim"),
        (GEMMA3, "--language-model-only", "256,T,T,T,F,F,F", "8,256,64,T,T,F", "bf16"),
        (
            GEMMA4,
            "--kv-cache-dtype nvfp4",
            "256,T,T,T,F,F,F 512,T,T,F,F,F,F",
            "8,256,64,T,T,F 8,512,64,T,F,F",
            "bf16:nvfp4",
        ),
        (
            GEMMA3,
            "--skip-tokenizer-init",
            "256,T,F,T,F,F,F 256,T,T,T,F,F,F",
            "8,256,64,T,T,F",
            "bf16",
        ),
        (hf("gpt_oss", "GptOssForCausalLM"), "", "64,T,T,T,T,F,F", "8,64,64,T,T,T", "bf16"),
        (hf("bloom", "BloomForCausalLM"), "", "64,T,T,F,F,F,F", "8,64,64,T,F,F", "bf16"),
        # vLLM enlarges its blocks until a page holds a linear layer's state.
        (HYBRID, "--block-size 16", "256,T,T,F,F,F,F", "8,256,64,T,F,F", "bf16"),
        (hf("bert", "BertModel"), "", "64,F,F,F,F,F,F", "", "fp16"),
    ],
)
def test_minimal_build_of_a_model(config, options, prefill, decode, dtypes, configure, monkeypatch):
    report = configure(config, *options.split())
    assert (report.status, report.covered) == (1, False), report.error
    backend, reason = "default", "Quire was installed without kernels"
    if "skim" in options:
        backend, reason = "QUIRE", "only Quire reads the skim cache"
    assert report.auto == dict(backend=backend, reason=reason)
    assert (report.prefill, report.decode) == (lines(prefill), lines(decode))
    variables = report.environment
    assert variables["QUIRE_DTYPES"] == dtypes
    latent = load(LatentVariant, Path(variables["QUIRE_LATENT_CONFIG"]))
    assert report.latent == latent.variants == []

    # A build of the written files covers the model, and one without their first line does not.
    variants = load(PrefillVariant, Path(variables["VLLM_CHUNK_PREFILL_CONFIG"])).variants
    variants += load(DecodeVariant, Path(variables["VLLM_PAGED_DECODE_CONFIG"])).variants
    kernels = [Kernel(index, "hopper", variant, dtypes) for index, variant in enumerate(variants)]
    monkeypatch.setattr(device, "extension", object)
    monkeypatch.setattr(device, "compiled_kernels", lambda _: kernels)
    report = configure(config, *options.split())
    assert (report.status, report.covered) == (0, True)
    assert report.auto["backend"] == "QUIRE"
    missing = kernels.pop(0).variant
    report = configure(config, *options.split())
    assert report.status == 1 and any(str(missing) in gap for gap in report.gaps)


@pytest.mark.parametrize(
    ("config", "options", "latent", "dtypes"),
    [
        (DEEPSEEK, "-tp 8", "16,F,F 64,F,T", "bf16"),
        (DEEPSEEK, "-tp 8 --kv-cache-dtype fp8", "16,F,F 64,F,T", "bf16,bf16:fp8_e4m3"),
        (GLM_SPARSE, "-tp 8", "8,T,F", "bf16"),
    ],
)
def test_a_latent_model_needs_no_decode_line(
    config, options, latent, dtypes, configure, monkeypatch
):
    report = configure(config, *options.split())
    assert report.status == 1, report.error
    assert (report.decode, report.latent) == ([], lines(latent))
    variables = report.environment
    assert variables["QUIRE_DTYPES"] == dtypes

    variants = load(PrefillVariant, Path(variables["VLLM_CHUNK_PREFILL_CONFIG"])).variants
    variants += load(LatentVariant, Path(variables["QUIRE_LATENT_CONFIG"])).variants
    kernels = [
        Kernel(0, "portable", each, entry) for each in variants for entry in dtypes.split(",")
    ]
    monkeypatch.setattr(device, "extension", object)
    monkeypatch.setattr(device, "compiled_kernels", lambda _: kernels)
    assert configure(config, *options.split()).covered


@pytest.mark.parametrize(
    "config",
    [
        GEMMA3,
        GEMMA4_IMAGES,
        RNJ1,
        LLAMA | {"architectures": ["Step1ForCausalLM"]},
        hf("unlimited-ocr", "UnlimitedOCRForCausalLM", language_config=NOT_LATENT),
    ],
    ids=lambda config: config["architectures"][0],
)
def test_the_default_build_covers_models_with_other_masks(config, configure, save, monkeypatch):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel

    words = Tokenizer(WordLevel({"0": 0, "<image>": 1}, unk_token="0"))
    words.save(f"{save(config)}/tokenizer.json")
    variants = load(PrefillVariant, PRESETS / "chunk_prefill_default.conf").variants
    variants += load(DecodeVariant, PRESETS / "paged_decode_default.conf").variants
    kernels = [Kernel(0, "hopper", variant, "bf16") for variant in variants]
    monkeypatch.setattr(device, "extension", object)
    monkeypatch.setattr(device, "compiled_kernels", lambda _: kernels)
    # Unlimited-OCR looks up a token as it is built.
    options = [] if config["model_type"] == "unlimited-ocr" else ["--skip-tokenizer-init"]
    report = configure(config, "--max-num-batched-tokens=8192", *options)
    assert report.status == 0, report


def test_a_drafters_layers_count(configure, save):
    drafter = save(LLAMA | {"head_dim": 64, "num_hidden_layers": 1}, "drafter")
    eagle = json.dumps({"model": drafter, "method": "eagle", "num_speculative_tokens": 3})
    report = configure(LLAMA, "--speculative-config", eagle)
    assert (report.served, report.attention_layers) == (3, 3)
    assert report.prefill == lines("64,T,T,F,F,F,F 128,T,T,F,F,F,F")

    mtp = ["--speculative-config.method=mtp", "--speculative-config.num_speculative_tokens=1"]
    assert configure(HYBRID, *mtp, "--force").served == 2


def test_a_drafter_that_is_not_causal_gets_quire_too(configure, save):
    masked = dict(mask_token_id=0, target_layer_ids=[0])
    drafter = LLAMA | hf("qwen3", "DFlashDraftModel", num_hidden_layers=1, dflash_config=masked)
    dflash = dict(model=save(drafter, "drafter"), method="dflash", num_speculative_tokens=3)
    report = configure(LLAMA, "--speculative-config", json.dumps(dflash))
    assert report.status == 1, report.error
    assert (report.served, report.attention_layers) == (3, 3)
    assert report.prefill == lines("128,T,F,F,F,F,F 128,T,T,F,F,F,F")


def layers_of_a_running_engine(folder):
    from tests.engine import jobs
    from vllm_plugin.engine.layers import quire_layers

    options = dict(dtype="bfloat16", load_format="dummy", block_size=16, kv_cache_dtype="fp8")
    options |= dict(max_model_len=512, max_num_batched_tokens=256)
    with jobs.engine(folder, jobs.Run(), **options) as llm:
        layers = quire_layers(llm.llm_engine.vllm_config).values()
        return len(layers), {spec for layer in layers for spec in layer.impl.specs}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the engine would take the whole GPU")
def test_the_layers_are_those_of_a_running_engine(save, child):
    small = dict(vocab_size=512, vocab_size_per_layer_input=512, hidden_size=128)
    kinds = dict(num_hidden_layers=4, layer_types=2 * ["sliding_attention", "full_attention"])
    folder = save(GEMMA4 | small | kinds | {"intermediate_size": 128, "num_kv_shared_layers": 2})
    limits = ["--max-model-len=512", "--max-num-batched-tokens=256"]
    options = [folder, "--block-size=16", "--kv-cache-dtype=fp8", *limits]
    report = child.submit(model.start_dry, options).result()
    assert {layer.block_size for layer in report.layers} == {16, 32}
    running = child.submit(layers_of_a_running_engine, folder).result()
    assert (report.served, set(report.layers)) == running
    assert "no GPU" in report.assumes


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (LLAMA, "--block-size 24", "block_size"),
        (LLAMA | {"head_dim": 100}, "", "head_size"),
        (LLAMA | {"head_dim": 96}, "--kv-cache-dtype nvfp4", "multiple of 64"),
        (hf("deepseek_v3", "DeepseekV3ForCausalLM"), "--kv-cache-dtype anchored", "kv_cache_dtype"),
        (hf("deepseek_v4", "DeepseekV4ForCausalLM"), "--kv-cache-dtype fp8", "their own backend"),
        (hf("flint", "FlintForCausalLM"), "", "Flint requires FlashInfer"),
        (hf("mamba2", "Mamba2ForCausalLM"), "", "the model has none"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(config, options, cause, configure, tmp_path):
    report = configure(config, *options.split())
    assert (report.status, report.covered) == (2, False)
    assert cause in report.refusal and cause in report.error
    assert not (tmp_path / "quire-config").exists()


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (LLAMA, "--block-size 0", "block_size"),
        (LLAMA, "-tp 3", "divisible by tensor parallel size"),
        (LLAMA, "--no-such-option", "--no-such-option"),
        (LLAMA, "--attention-backend TRITON_ATTN", "another backend"),
        (hf("mistral", "MistralForCausalLM", sliding_window="4096"), "", "'sliding_window'"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(config, options, cause, configure, tmp_path):
    report = configure(config, *options.split())
    assert report.status == 2 and cause in report.error
    assert not (tmp_path / "quire-config").exists()


def test_no_lines_are_offered_for_float32(save, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "extension", object)
    monkeypatch.setattr(device, "compiled_kernels", lambda _: [])
    assert main(["config", save(LLAMA), "--dtype", "float32"]) == 1
    assert "the kernels take bfloat16 and float16" in capsys.readouterr().out
    assert not (tmp_path / "quire-config").exists()


def test_bench_takes_the_same_layers(save, capsys):
    assert main(["bench", "--list", "--json", save(LLAMA), "-tp", "4", "--max-model-len=99"]) == 0
    names = [each["name"] for each in json.loads(capsys.readouterr().out)["workloads"]]
    assert names and all(name.startswith("16:1:128 ") for name in names)


@pytest.mark.parametrize("words", ["--max-model-len 99 model", "--check a.conf --no-such-option"])
def test_an_unknown_option_needs_a_model_before_it(words, capsys):
    with pytest.raises(SystemExit):
        main(["config", *words.split()])
    assert "go after a MODEL" in capsys.readouterr().err


def test_a_users_file_is_never_overwritten_silently(configure, tmp_path):
    prefill, decode = (tmp_path / f"quire-config/{name}.conf" for name in ("prefill", "decode"))
    configure(LLAMA)
    annotated = decode.read_text() + "# Mine.\n"
    decode.write_text(annotated)
    assert configure(LLAMA).command
    assert decode.read_text() == annotated

    prefill.unlink()
    assert "decode.conf exists and differs" in configure(LLAMA, "--block-size", "16").error
    assert decode.read_text() == annotated and not prefill.exists()
    configure(LLAMA, "--block-size", "16", "--force")
    assert [variant.pagesize for variant in load(DecodeVariant, decode).variants] == [16]


def test_rebuild_command_keeps_paths_as_text(configure, tmp_path):
    folder = tmp_path / "my $(dir); it's"
    words = shlex.split(configure(LLAMA, "-o", str(folder)).command.replace("\\\n", ""))
    assert f"VLLM_CHUNK_PREFILL_CONFIG={folder}/prefill.conf" in words
    assert "--no-deps" in words


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///src/a%20b", "dir_info": {"editable": True}}, "-e '/src/a b'"),
        ({"url": "file:///src/q", "dir_info": {}}, "/src/q"),
        ({"url": "file:///q", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, "git+file:///q@1f"),
        ({"url": "file:///q.tar.gz", "archive_info": {}}, "file:///q.tar.gz"),
        ({"url": "file:///q.whl", "archive_info": {}}, rebuild.UNKNOWN_SOURCE),
    ],
)
def test_rebuild_uses_the_source_it_was_installed_from(origin, source, monkeypatch):
    monkeypatch.setattr(
        rebuild, "_record", {"INSTALLER": "pip", "direct_url.json": json.dumps(origin)}.get
    )
    assert rebuild.rebuild_command({}).endswith(f"--no-deps {source}")


def test_check_lists_variants_and_mistakes(tmp_path, capsys):
    path = tmp_path / "mine.conf"
    path.write_text("8,64,16,true,false,false\n8,64,16,maybe,false,false\n")
    assert main(["config", "--check", str(path)]) == 1
    output = capsys.readouterr().out
    assert "  8,64,16,true,false,false\n" in output
    assert f"{path}:2: '8,64,16,maybe,false,false': bad boolean 'maybe' for causal" in output

    presets = sorted(preset.name for preset in PRESETS.glob("*.conf"))
    assert main(["config", "--json", "--check", *presets]) == 0
    files = json.loads(capsys.readouterr().out)["files"]
    assert [each["kind"] for each in files] == ["prefill", "prefill", "latent", "decode", "decode"]


def test_check_knows_a_latent_file_by_its_lines(tmp_path, capsys):
    path, prefill = tmp_path / "mine.conf", tmp_path / "prefill.conf"
    path.write_text("16,true,false\n16,true,true\n")
    assert main(["config", "--check", str(path)]) == 1
    output = capsys.readouterr().out
    assert "latent variants: 1, mistakes: 1" in output and "sparse takes no prefill" in output

    prefill.touch()
    for line, status in (("16,true,false", 0), ("16,false,false", 1)):
        path.write_text(line)
        assert main(["config", "--check", str(prefill), str(path)]) == status


def test_check_does_not_guess(tmp_path, capsys):
    path = tmp_path / "mine.conf"
    assert main(["config", "--check", str(path)]) == 2
    assert "No such file" in capsys.readouterr().err
    path.write_text("all")
    assert main(["config", "--check", str(path)]) == 2
    assert "--kind" in capsys.readouterr().err
    assert main(["config", "--check", str(path), "--kind", "decode"]) == 0


@pytest.mark.parametrize("command", ["", "doctor", "config", "bench"])
def test_help(command):
    argv = [sys.executable, "-m", "vllm_plugin.tools", *command.split(), "--help"]
    text = subprocess.check_output(argv, text=True, cwd=PRESETS.parent)
    assert f"usage: quire {command}" in text
    assert ("--json" if command else "doctor") in text


def test_check_loads_neither_vllm_nor_torch():
    script = (
        "import sys; sys.modules.update(vllm=None, torch=None); from vllm_plugin.tools import main;"
        "sys.exit(main(['config', '--check', 'paged_decode_default.conf']))"
    )
    assert b"mistakes: 0" in subprocess.check_output([sys.executable, "-c", script])
