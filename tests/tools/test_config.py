"""`quire config`, and the command line around it."""

import json
import shlex
import subprocess
import sys

import pytest

from vllm_plugin.catalog.config_file import PRESETS, read_decode, read_prefill
from vllm_plugin.catalog.selection import Kernel
from vllm_plugin.runtime import device
from vllm_plugin.tools import main, rebuild

LLAMA = dict(model_type="llama", num_attention_heads=64, num_key_value_heads=4, hidden_size=8192)


@pytest.fixture
def configure(tmp_path, monkeypatch, capsys):
    """Run `quire config` on a model folder, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()

    def run(config, *options):
        (tmp_path / "model/config.json").write_text(json.dumps(config))
        status = main(["config", "model", "--json", *options])
        output = capsys.readouterr()
        return json.loads(output.out) if status == 0 else output.err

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
        ("gemma2", "--kv-cache-dtype nvfp4", "256,T,T,T,F,F,F", "8,256,64,T,T,F", "bf16:nvfp4"),
        ("gemma4", "", "256,T,T,T,F,F,F 512,T,T,F,F,F,F", "8,256,64,T,T,F 8,512,64,T,F,F", "bf16"),
        ("mistral", "--dtype float16", "128,T,T,T,F,F,F", "8,128,64,T,T,F", "fp16"),
        ("qwen2", "", "128,T,T,F,F,F,F", "8,128,64,T,F,F", "bf16"),
        ("gpt_oss", "", "64,T,T,T,T,F,F", "8,64,64,T,T,T", "bf16"),
        ("phi3", "", "96,T,T,F,F,F,F", "8,96,64,T,F,F", "bf16"),
        ("falcon", "", "64,T,T,F,F,F,F", "32,64,64,T,F,F", "bf16"),
        ("qwen3_5", "--block-size 16", "256,T,T,F,F,F,F 256,T,T,F,F,F,T", "8,256,16,T,F,F", "bf16"),
        ("bert", "", "64,F,F,F,F,F,F", "", "fp16"),
        (
            "whisper",
            "",
            "64,F,F,F,F,F,F 64,T,F,F,F,F,F 64,T,T,F,F,F,F",
            "8,64,64,F,F,F 8,64,64,T,F,F",
            "bf16",
        ),
    ],
)
def test_minimal_build_of_a_model(config, options, prefill, decode, dtypes, configure, monkeypatch):
    config = {"model_type": config} if isinstance(config, str) else config
    report = configure(config, *options.split())
    assert (report["prefill"], report["decode"]) == (lines(prefill), lines(decode))
    variables = report["environment"]
    assert variables["QUIRE_DTYPES"] == dtypes

    # A build of the written files covers the model, and one without their first line does not.
    variants = read_prefill(variables["VLLM_CHUNK_PREFILL_CONFIG"])
    variants += read_decode(variables["VLLM_PAGED_DECODE_CONFIG"])
    kernels = [Kernel(index, "hopper", variant, dtypes) for index, variant in enumerate(variants)]
    monkeypatch.setattr(device, "extension", object)
    monkeypatch.setattr(device, "compiled_kernels", lambda _: kernels)
    assert configure(config, *options.split())["covered"]
    if config["model_type"] != "gemma4":  # Its wider kernel lacks only the window.
        missing = kernels.pop(0).variant
        report = configure(config, *options.split())
        assert not report["covered"] and any(str(missing) in gap for gap in report["gaps"])


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (LLAMA, "--block-size 24", "multiple of 16"),
        (LLAMA, "--block-size 0", "multiple of 16"),
        (LLAMA, "-tp 3", "cannot be split"),
        (LLAMA, "-tp 0", "the least is 1"),
        ({"model_type": "phi3"}, "--kv-cache-dtype nvfp4", "multiple of 64"),
        ({"model_type": "deepseek_v3"}, "", "latent attention"),
        ({"model_type": "mamba"}, "", "no attention layer"),
        ({"model_type": "no-such-type"}, "", "no-such-type"),
        (LLAMA | {"hidden_size": "wide"}, "", "hidden_size"),
        (LLAMA | {"sliding_window": "4096"}, "", "sliding_window '4096'"),
        (LLAMA | {"v_head_dim": 64.5}, "", "v_head_dim 64.5"),
        (LLAMA | {"head_dim": 100}, "", "head_size is 100"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(config, options, cause, configure, tmp_path):
    assert cause in configure(config, *options.split())
    assert not (tmp_path / "quire-config").exists()


def test_a_users_file_is_never_overwritten_silently(configure, tmp_path):
    prefill, decode = (tmp_path / f"quire-config/{name}.conf" for name in ("prefill", "decode"))
    configure(LLAMA)
    annotated = decode.read_text() + "# Mine.\n"
    decode.write_text(annotated)
    assert "command" in configure(LLAMA)
    assert decode.read_text() == annotated

    prefill.unlink()
    assert "decode.conf exists and differs" in configure(LLAMA, "--block-size", "16")
    assert decode.read_text() == annotated and not prefill.exists()
    configure(LLAMA, "--block-size", "16", "--force")
    assert [variant.pagesize for variant in read_decode(decode)] == [16]


def test_rebuild_command_keeps_paths_as_text(configure, tmp_path):
    folder = tmp_path / "my $(dir); it's"
    words = shlex.split(configure(LLAMA, "-o", str(folder))["command"].replace("\\\n", ""))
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
    assert [each["kind"] for each in files] == ["prefill", "prefill", "decode", "decode"]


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
