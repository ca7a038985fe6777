"""Scripts, and their kernels as Python callables."""

from xform.api.compiled import CompiledKernel
from xform.api.files import bundled_scripts, find_script
from xform.api.route import BACKENDS, choose_route
from xform.api.script import Script, load, loads

__all__ = [
    "BACKENDS",
    "CompiledKernel",
    "Script",
    "bundled_scripts",
    "choose_route",
    "find_script",
    "load",
    "loads",
]
