"""Load a built module, and check that it holds exactly what the environment asked for."""

import sys

import vllm_plugin
from vllm_plugin.builder.recipe import recipe_from_environment
from vllm_plugin.builder.units import Unit, parse_dtypes, translation_units
from vllm_plugin.runtime.device import compiled_kernels, extension


def main(folder: str) -> None:
    vllm_plugin.__path__.insert(0, folder)
    kernels = compiled_kernels(extension())
    recipe = recipe_from_environment()
    assert recipe is not None, "no kernels were built"
    # Writing the units again from the module's own list must give the ones that were compiled.
    held: set[Unit] = set()
    for variant, tier in {(kernel.variant, kernel.tier) for kernel in kernels}:
        dtypes = [k.dtypes for k in kernels if (k.variant, k.tier) == (variant, tier)]
        units = translation_units([variant], parse_dtypes(",".join(dtypes)), hopper=True)
        held.update(unit for unit in units if unit.tier == tier)
    wrong = sorted(unit.name for unit in held ^ set(recipe.units))
    assert not wrong, f"the module and the config differ in {wrong}"
    print(f"The module loads, and holds the {len(kernels)} kernels of its config.")


if __name__ == "__main__":
    main(sys.argv[1])
