"""For tools that look for this file. pyproject.toml has the settings, and nothing is compiled."""

from setuptools import setup

setup()
