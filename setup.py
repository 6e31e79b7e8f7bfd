"""Adds the native CPU library to what pyproject.toml declares."""

from runpy import run_path

from setuptools import setup

RASTERIZER = "submodules/diff-gaussian-rasterization"

setup(**run_path(f"{RASTERIZER}/native_build.py")["setup_arguments"](RASTERIZER))
