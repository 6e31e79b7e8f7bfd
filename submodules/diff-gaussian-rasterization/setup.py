"""Adds the native CPU library to what pyproject.toml declares."""

from runpy import run_path

from setuptools import setup

setup(**run_path("native_build.py")["setup_arguments"]("."))
