"""Builds the optional C extension. The metadata is in setup.cfg."""

import sysconfig
from glob import glob

import numpy
from setuptools import Extension, setup

# Free-threaded Pythons have no stable ABI.
abi3 = not sysconfig.get_config_var("Py_GIL_DISABLED")

native = Extension(
    "ringcoll._native",
    sources=sorted(glob("ringcoll/csrc/*.c")),
    depends=sorted(glob("ringcoll/csrc/*.h")),
    include_dirs=[numpy.get_include()],
    libraries=["m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if abi3 else [],
    # A fused multiply-add rounds once where NumPy rounds twice.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
    py_limited_api=abi3,
    optional=True,
)

setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}} if abi3 else {})
