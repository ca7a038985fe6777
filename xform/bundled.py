"""Finds the folders that ship with xform, and the one that it caches in."""

import os
from pathlib import Path


def folder(name: str) -> Path:
    """`grammar` or `scripts`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("XFORM_CACHE") or platformdirs.user_cache_path("xform")).expanduser().absolute()
