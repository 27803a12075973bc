"""Checks Python's version, and maps tools/ and zoo_weights/ into the package. All else is in pyproject.toml."""

import sys

from setuptools import find_packages, setup

if sys.version_info >= (3, 15):  # pip's own error would not give the reason.
    sys.exit("keras-nodules needs Python 3.14, because TensorFlow has no build for 3.15. Use python3.14 -m venv")

EXTERNAL_PACKAGE_DIRECTORIES = {"keras_nodules.tools": "tools", "keras_nodules.zoo_weights": "zoo_weights"}

setup(
    packages=[*find_packages(include=["keras_nodules*"]), *EXTERNAL_PACKAGE_DIRECTORIES],
    package_dir={"keras_nodules": "keras_nodules", **EXTERNAL_PACKAGE_DIRECTORIES},
    package_data={
        "keras_nodules": ["py.typed"],
        "keras_nodules.report": ["templates/*", "templates/scripts/*"],
        "keras_nodules.metrics": ["templates/*"],
        "keras_nodules.store": ["*.sql"],
        "keras_nodules.web": ["templates/*", "templates/scripts/*"],
        "keras_nodules.zoo_weights": ["*/*", "*/*/*"],
    },
    include_package_data=False,
)
