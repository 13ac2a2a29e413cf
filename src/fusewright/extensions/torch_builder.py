"""The script that a build runs: PyTorch's builder, with ninja, on the JSON recipe that is its one argument.

It has a process of its own because that builder keeps its settings in globals and writes to the standard output.
"""

import json
import sys


def main(recipe_path: str) -> None:
    import setuptools
    from torch.utils import cpp_extension

    with open(recipe_path, encoding="utf-8") as file:
        recipe = json.load(file)
    # PyTorch's CPU wheel leaves this unset, though its headers are all that a CUDA op on the stable ABI needs.
    cpp_extension.CUDA_HOME = recipe.pop("cuda_home")
    library = cpp_extension.CppExtension("library", py_limited_api=True, **recipe)
    command = cpp_extension.BuildExtension.with_options(use_ninja=True, no_python_abi_suffix=True)
    setuptools.setup(
        name="library",
        packages=[],
        ext_modules=[library],
        cmdclass={"build_ext": command},
        script_args=["build_ext", "--build-lib", "out", "--build-temp", "objects"],
    )


if __name__ == "__main__":
    main(sys.argv[1])
