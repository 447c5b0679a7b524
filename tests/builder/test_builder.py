"""From settings to translation units, and real builds of a toy source tree."""

import ctypes
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from vllm_plugin.builder import architectures, jobs, recipe, skipped, toolkit
from vllm_plugin.builder.architectures import Architecture, target_architectures
from vllm_plugin.builder.compile import _ninja_file, build_module
from vllm_plugin.builder.errors import BuildError
from vllm_plugin.builder.recipe import Recipe, recipe_from_environment
from vllm_plugin.builder.toolkit import find_toolkit
from vllm_plugin.builder.units import DEFAULT_DTYPES, parse_dtypes, translation_units
from vllm_plugin.catalog.config_file import all_variants
from vllm_plugin.catalog.variants import KINDS, DecodeVariant, LatentVariant, PrefillVariant

PREFILL = PrefillVariant(128, True, True, False, False, True, False)
DECODE = DecodeVariant(8, 96, 16, True, False, True)
DENSE, SPARSE = LatentVariant(16, False, False), LatentVariant(16, True, False)
SETTINGS = (
    "VLLM_CHUNK_PREFILL_CONFIG VLLM_PAGED_DECODE_CONFIG QUIRE_DTYPES QUIRE_STRICT_CONFIG "
    "QUIRE_WERROR QUIRE_NO_KERNELS MAX_JOBS TORCH_CUDA_ARCH_LIST QUIRE_LATENT_CONFIG"
)


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    for name in SETTINGS.split():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(architectures, "visible_gpus", lambda: "")


def fake_cuda(folder, release):
    nvcc = folder / "bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    return nvcc


@pytest.fixture
def cuda_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(fake_cuda(tmp_path / "cuda", "12.8").parent.parent))


def test_dtypes_as_people_type_them():
    assert parse_dtypes(" FP16, bf16 : NVFP4,\r\nfp16\nbf16,") == ["bf16", "fp16", "bf16:nvfp4"]
    assert parse_dtypes(" ") == DEFAULT_DTYPES.split(",")


@pytest.mark.parametrize("entry", ["fp32", "nvfp4", "bf16:fp8", "bf16:", "bf16:fp16"])
def test_unknown_dtype_is_named(entry):
    with pytest.raises(ValueError, match=f"QUIRE_DTYPES has '{entry}'"):
        parse_dtypes(f"bf16,{entry}")


def test_a_unit_registers_its_variant_in_each_dtype():
    hopper, portable = translation_units([PREFILL], ["bf16", "fp16:fp8_e4m3"], hopper=True)
    assert (hopper.tier, portable.tier) == ("hopper", "portable")
    assert " ".join(hopper.text.split()) == (
        '#include "prefill/hopper/kernel.cuh" #include "host/registration.cuh" namespace quire { '
        "using Variant = PrefillVariant<128, true, true, false, false, true, false>; "
        "static const Registration< hopper::Prefill<Variant, Bf16, Native>, "
        "hopper::Prefill<Variant, Fp16, E4m3>> registration; } // namespace quire"
    )
    assert portable.text == hopper.text.replace("hopper/kernel", "hopper").replace(
        "hopper", "portable"
    )


def test_anchored_is_left_out_without_pages():
    paged = replace(PREFILL, headsize=128, paged=True)
    assert len(translation_units([paged], ["bf16:anchored"], hopper=True)) == 2
    assert translation_units([replace(paged, paged=False)], ["bf16:anchored"], hopper=True) == []


def test_nvfp4_is_left_out_at_head_size_96():
    (unit,) = translation_units([DECODE], ["bf16", "bf16:nvfp4"], hopper=True)
    assert "DecodeVariant<8, 96, 16, true, false, true>" in unit.text
    assert re.findall(r"portable::Decode<(.*?)>", unit.text) == ["Variant, Bf16, Native"]
    assert translation_units([DECODE], ["bf16:nvfp4"], hopper=True) == []


def test_a_latent_unit_has_only_the_caches_that_it_reads():
    def caches(variant):
        units = translation_units([variant], parse_dtypes(""), hopper=True)
        (found,) = {frozenset(re.findall(r"<Variant, \w+, (\w+)>", unit.text)) for unit in units}
        return found

    assert caches(DENSE) == {"Native", "E4m3"}
    assert caches(SPARSE) == {"Native", "E4m3", "DsMla"}
    assert "DsMla" not in caches(DECODE)


def test_every_unit_has_a_name_of_its_own():
    variants = [variant for kind in KINDS.values() for variant in all_variants(kind)]
    units = translation_units(variants, ["bf16"], hopper=True)
    assert len({unit.name for unit in units}) == len(units)


def test_both_tile_policies_share_one_portable_unit():
    units = translation_units([replace(PREFILL, b16=True), PREFILL], ["bf16"], hopper=True)
    assert [unit.tier for unit in units] == ["hopper", "portable", "hopper"]


def test_sources_are_found_in_subfolders_and_long_jobs_start_first(cuda_home, tmp_path):
    for name in ("cache/write.cu", "host/bindings.cpp"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    units = translation_units([DECODE, PREFILL], ["bf16"], hopper=True)
    text = _ninja_file(replace(recipe_from_environment(), units=units), tmp_path)
    decode, hopper, portable = (f"units/{unit.name}.cu" for unit in units)
    expected = ["csrc/host/bindings.cpp", "csrc/cache/write.cu", hopper, portable, decode]
    assert re.findall(r": compile (\S+)", text)[:-1] == expected


@pytest.mark.parametrize(
    ("listed", "gpus", "expected"),
    [
        ("", "", "8.0 9.0"),
        ("", "8.9\n8.9\n", "8.9"),
        ("", "7.5\n", ""),
        ("9.0a; 7.5 8.6+ptx,12.0f 8.6", "8.9\n", "8.6+PTX 9.0 12.0"),
    ],
)
def test_architectures_come_from_the_list_or_else_the_gpus(listed, gpus, expected, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(architectures, "visible_gpus", lambda: gpus)
    assert " ".join(map(str, target_architectures())) == expected


@pytest.mark.parametrize(
    ("cores", "gib", "max_jobs", "expected"),
    [(16, 128, "", 16), (16, 9, "", 4), (16, 1, "", 1), (16, 128, " 3 ", 3), (16, 9, "64", 4)],
)
def test_jobs_fit_cores_memory_and_max_jobs(cores, gib, max_jobs, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(jobs, "available_memory", lambda: gib << 30)
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    assert jobs.job_count() == expected


@pytest.mark.parametrize("text", ["0", "-1", "many"])
def test_bad_max_jobs_is_named(text, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", text)
    with pytest.raises(BuildError, match=f"MAX_JOBS is '{text}'"):
        jobs.job_count()


def test_the_toolkit_is_cuda_homes_or_the_first_new_enough(tmp_path, monkeypatch):
    old, new = fake_cuda(tmp_path / "old", "12.4"), fake_cuda(tmp_path / "new", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "old"))
    with pytest.raises(BuildError, match=r"CUDA 12\.4 .* is too old"):
        find_toolkit()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BuildError, match=r"CUDA_HOME is .* but there is no"):
        find_toolkit()
    monkeypatch.setattr(toolkit, "_candidates", lambda: [old, new])
    assert find_toolkit() == toolkit.Toolkit(new, (13, 0))


@pytest.mark.parametrize(("listed", "hopper_units"), [("8.0 9.0", 29), ("8.0 12.0", 0)])
def test_only_a_build_for_hopper_has_its_units(listed, hopper_units, cuda_home, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    tiers = [unit.tier for unit in recipe_from_environment().units]
    assert (tiers.count("hopper"), tiers.count("portable")) == (hopper_units, 14 + 17 + 8)


def test_recipe_holds_exactly_the_users_lines(cuda_home, tmp_path, monkeypatch):
    for variable, variant in [("CHUNK_PREFILL", PREFILL), ("PAGED_DECODE", DECODE)]:
        (tmp_path / variable).write_text(f"{variant}\n")
        monkeypatch.setenv(f"VLLM_{variable}_CONFIG", str(tmp_path / variable))
    monkeypatch.setenv("QUIRE_DTYPES", "fp16")
    assert recipe_from_environment().units == translation_units([PREFILL, DECODE], ["fp16"], True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("VLLM_CHUNK_PREFILL_CONFIG", "absent.conf"),
        ("VLLM_PAGED_DECODE_CONFIG", "/absent/paged_decode_full.conf"),
        ("QUIRE_LATENT_CONFIG", "absent.conf"),
        ("TORCH_CUDA_ARCH_LIST", "Hopper"),
        ("QUIRE_WERROR", "maybe"),
    ],
)
def test_bad_setting_is_named(name, text, cuda_home, monkeypatch):
    monkeypatch.setenv(name, text)
    with pytest.raises((BuildError, ValueError), match=f"{name} (is|has) '{text}'"):
        recipe_from_environment()


@pytest.fixture
def listing(cuda_home, tmp_path, monkeypatch):
    def recipe_of(prefill, decode):
        for variable, text in [("CHUNK_PREFILL", prefill), ("PAGED_DECODE", decode)]:
            (tmp_path / variable).write_text(str(text))
            monkeypatch.setenv(f"VLLM_{variable}_CONFIG", str(tmp_path / variable))
        return recipe_from_environment()

    return recipe_of


@pytest.mark.parametrize(
    ("prefill", "decode", "cause"),
    [
        ("", DECODE, "PREFILL lists no variant"),
        ("# Only a comment\n", "", "PREFILL lists no variant"),
        (PREFILL, "", "DECODE lists no variant"),
        (DECODE, PREFILL, "PREFILL has no valid line"),
    ],
)
def test_a_build_that_could_serve_nothing_fails(prefill, decode, cause, listing):
    with pytest.raises((BuildError, ValueError), match=cause):
        listing(prefill, decode)


def test_dtypes_that_suit_no_line_fail(listing, monkeypatch):
    monkeypatch.setenv("QUIRE_DTYPES", "bf16:nvfp4")
    with pytest.raises(BuildError, match="suits no head size"):
        listing(replace(PREFILL, headsize=96), DECODE)


def test_an_encoders_build_needs_no_decode_line(listing):
    assert len(listing(replace(PREFILL, paged=False), "# None\n").units) == 2


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({}, 16),
        ({"VLLM_CHUNK_PREFILL_CONFIG": " "}, 16),
        ({"VLLM_CHUNK_PREFILL_CONFIG": "chunk_prefill_default.conf"}, 0),
        ({"VLLM_PAGED_DECODE_CONFIG": "paged_decode_default.conf"}, 0),
        (
            {
                "VLLM_PAGED_DECODE_CONFIG": "paged_decode_default.conf",
                "QUIRE_LATENT_CONFIG": "latent_default.conf",
            },
            16,
        ),
    ],
)
def test_the_latent_preset_is_the_default_only_beside_the_others(
    variables, count, cuda_home, monkeypatch
):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    assert sum(unit.name.startswith("latent") for unit in recipe_from_environment().units) == count


def test_only_a_sparse_models_build_needs_no_prefill_line(listing, tmp_path, monkeypatch):
    latent = tmp_path / "latent.conf"
    monkeypatch.setenv("QUIRE_LATENT_CONFIG", str(latent))
    latent.write_text(str(SPARSE))
    names = [unit.name for unit in listing("", "").units]
    assert names == ["latent_hopper_r16_sparse", "latent_portable_r16_sparse"]
    latent.write_text(str(DENSE))
    with pytest.raises(BuildError, match="PREFILL lists no variant"):
        listing("", "")


def test_skipped_lines_reach_the_module_as_text(listing, tmp_path):
    (line,) = lines = listing(f'{PREFILL}\n"; }} é \\ ??/ %s\n', DECODE).skipped
    assert "CHUNK_PREFILL:2:" in line
    command = ["g++", "-shared", "-fPIC", "-fvisibility=hidden", "-xc++", "-", "-o", "module.so"]
    subprocess.run(command, input=skipped.source(lines), text=True, cwd=tmp_path, check=True)
    assert skipped.read(str(tmp_path / "module.so")) == [line]


def test_fallback_only_says_why(cuda_home, monkeypatch, caplog):
    monkeypatch.setattr(recipe, "find_toolkit", lambda: None)
    assert recipe_from_environment() is None
    monkeypatch.setenv("QUIRE_NO_KERNELS", "1")
    assert recipe_from_environment() is None
    assert "no nvcc" in caplog.messages[0] and "QUIRE_NO_KERNELS" in caplog.messages[1]


TOY_KERNEL = """
#pragma once
#include "host/registration.cuh"
namespace quire::{tier} {{
template <class V, class Q, class K> struct Prefill {{
  static const void* entry() {{ return reinterpret_cast<const void*>(kernel<Prefill>); }}
}};
}}
"""
TOY = {
    "prefill/portable.cuh": TOY_KERNEL.format(tier="portable"),
    "prefill/hopper/kernel.cuh": TOY_KERNEL.format(tier="hopper")
    + "#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)\n#error not 90a\n#endif\n",
    "host/registration.cuh": """
#pragma once
extern int registered;
namespace quire {
struct Bf16; struct Native;
template <int, bool...> struct PrefillVariant;
template <class> __global__ void kernel() {}
template <class... K> struct Registration {
  Registration() { ((registered += K::entry() != nullptr), ...); }
};
}
""",
    "bindings.cpp": """
#include <cuda_runtime_api.h>
int registered;
extern "C" __attribute__((visibility("default"))) int count() { return registered; }
""",
}
SPILLING = """
__global__ void __maxnreg__(24) spill(volatile float* data) {
  float kept[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) kept[i] = data[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) data[i] = kept[63 - i];
}
"""


@pytest.fixture
def toy(tmp_path):
    """A source tree in a folder whose name means something to both the shell and ninja."""
    found = find_toolkit()
    if found is None:
        pytest.skip("needs nvcc")
    root = tmp_path / "it's a $HOME: folder"
    for name, text in TOY.items():
        (root / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "csrc" / name).write_text(text)
    units = translation_units([PREFILL], ["bf16"], hopper=True)
    return root, Recipe(found, [Architecture(80), Architecture(90)], units, werror=True)


def build(root, toy_recipe, capfd):
    """The sources that were compiled, and all that was printed."""
    build_module(toy_recipe, root / "csrc", root / "build", root / "toy.so")
    output = capfd.readouterr().out
    return re.findall(r"^\[\d+/\d+, .*\] \w+/(\S+)", output, re.MULTILINE), output


def registered(root, copy):
    return ctypes.CDLL(str(shutil.copy(root / "toy.so", root / copy))).count()


def test_build_is_incremental_and_self_contained(toy, capfd):
    root, both = toy
    hopper, portable = both.units
    assert len(build(root, both, capfd)[0]) == 4
    assert registered(root, "first.so") == 2
    dynamic = subprocess.check_output(["readelf", "-d", "--dyn-syms", root / "toy.so"], text=True)
    assert "cuda" not in dynamic and "registered" not in dynamic

    assert build(root, both, capfd)[0] == []
    (root / "csrc/prefill/hopper/kernel.cuh").touch()
    assert build(root, both, capfd)[0] == [f"{hopper.name}.cu"]
    assert build(root, replace(both, units=[portable]), capfd)[0] == []
    assert registered(root, "second.so") == 1


def test_spills_are_reported_and_errors_stop_the_build(toy, capfd):
    root, strict = toy
    strict = replace(strict, units=[], architectures=[Architecture(80)])
    (root / "csrc/spill.cu").write_text(SPILLING)
    with pytest.raises(BuildError):
        build(root, strict, capfd)
    assert "spilled" in capfd.readouterr().out
    assert not (root / "toy.so").exists()

    lenient = replace(strict, werror=False)
    assert "spilled" in build(root, lenient, capfd)[1]
    (root / "csrc/spill.cu").write_text("int broken = undeclared_name;")
    with pytest.raises(BuildError, match="failed to compile"):
        build(root, lenient, capfd)
    assert "undeclared_name" in capfd.readouterr().out
