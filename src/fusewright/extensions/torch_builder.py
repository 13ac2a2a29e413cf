"""The script that a build runs: PyTorch's builder, with ninja, on the JSON recipe that is its one argument.

It has a process of its own because that builder keeps its settings in globals and writes to the standard output.
"""

import json
import sys
from pathlib import Path


def load_on_trial(name: str) -> None:
    """A library with a missing symbol or the wrong namespace fails here, rather than in the process that needs it.

    PyTorch's CPU wheel cannot load a CUDA binary, so there this trial is skipped.
    """
    import torch

    try:
        torch.ops.load_library(str(next(Path("out").iterdir())))
    except OSError as error:
        sys.exit(f"error: it does not load: {str(error.__cause__ or error).partition('.so: ')[2] or error}")
    if not any(op.startswith(f"{name}::") for op in torch._C._dispatch_get_all_op_names()):
        sys.exit(f"error: it registers no op in torch.ops.{name}; write STABLE_TORCH_LIBRARY({name}, m)")


def main(recipe_path: str) -> None:
    import setuptools
    import torch
    from torch.utils import cpp_extension

    with open(recipe_path, encoding="utf-8") as file:
        recipe = json.load(file)
    # PyTorch's CPU wheel leaves this unset, though its headers are all that a CUDA op on the stable ABI needs.
    cpp_extension.CUDA_HOME = recipe.pop("cuda_home")
    name = recipe.pop("name")
    library = cpp_extension.CppExtension("library", py_limited_api=True, **recipe)
    setuptools.setup(
        name="library",
        packages=[],
        ext_modules=[library],
        cmdclass={"build_ext": cpp_extension.BuildExtension},
        script_args=["build_ext", "--build-lib", "out", "--build-temp", "objects"],
    )
    if torch.version.cuda or not cpp_extension.CUDA_HOME:
        load_on_trial(name)


if __name__ == "__main__":
    main(sys.argv[1])
