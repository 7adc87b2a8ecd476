"""Installs the three sibling directories as subpackages of `sgg`, so that none can be shadowed."""

from setuptools import find_packages, setup

SIBLINGS = ("baselines", "data_prep", "evaluation")
siblings = find_packages(include=[f"{name}*" for name in SIBLINGS])

setup(
    packages=[*find_packages(include=["sgg", "sgg.*"]), *(f"sgg.{name}" for name in siblings)],
    package_dir={"sgg": "sgg"} | {f"sgg.{name}": name for name in SIBLINGS},
)
