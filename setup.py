"""Builds the compiled modules with CMake and ninja. Everything else is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def run(self) -> None:
        super().run()
        # A checkout that is built in place, and not installed, finds the Triton kernels through this link.
        if self.inplace and not self.editable_mode and not (link := Path("cvae_fast_kernels")).exists():
            link.symlink_to(Path("kernels", link))

    def build_extensions(self) -> None:
        paths = [Path(self.get_ext_fullpath(extension.name)).resolve() for extension in self.extensions]
        for stale in paths:
            stale.unlink(missing_ok=True)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": paths[0].parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        flags = [f"-D{name}={value}" for name, value in settings.items()] + shlex.split(os.getenv("CMAKE_ARGS", ""))
        # --fresh, because an earlier cache names build tools from an isolated environment that is gone.
        subprocess.run(["cmake", "--fresh", "-G", "Ninja", "-S", ".", "-B", self.build_temp, *flags], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    packages=[*find_packages(include=["cvae_fast*"]), *find_packages("kernels")],
    package_dir={"cvae_fast": "cvae_fast", "cvae_fast_kernels": "kernels/cvae_fast_kernels"},
    ext_modules=[Extension("cvae_fast._cpu", sources=[]), Extension("cvae_fast._cuda", sources=[], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)
