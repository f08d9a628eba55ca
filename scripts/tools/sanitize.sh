#!/usr/bin/env bash
# The shared-memory protocol under ThreadSanitizer, then the tests on an extension built with
# AddressSanitizer and UndefinedBehaviorSanitizer. It needs gcc. Run it with `make sanitize`.
set -euo pipefail
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

gcc -std=gnu11 -O1 -g -fsanitize=thread -Iringcoll/csrc -o "$scratch/threads" \
    tests/programs/host_threads.c ringcoll/csrc/{host,run,methods,layout,work,loops*}.c -lm
# Older sanitizers cannot cope with a recent kernel's address randomization.
setarch -R "$scratch/threads"

cp -r ringcoll pytest_ringcoll.py tests scripts pyproject.toml "$scratch"
cd "$scratch"
includes=$(python -c 'import numpy, sysconfig; print(numpy.get_include(), sysconfig.get_path("include"), sep=":")')
CPATH=$includes gcc -std=gnu11 -O1 -g -shared -fPIC -ffp-contract=off -fvisibility=hidden \
    -DPy_LIMITED_API=0x030B0000 -fsanitize=address,undefined -fno-sanitize-recover=all \
    -o ringcoll/_native.abi3.so ringcoll/csrc/*.c -lm

# The sanitizer must be loaded first, and needs libstdc++ to follow torch's exceptions. It
# crashes on the way that UCX's CMA transport calls process_vm_readv.
preload="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
sanitized=(env LD_PRELOAD="$preload" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc
    PYTHONPATH="$scratch" UCX_MEM_EVENTS=no UCX_TLS=^cma setarch -R python)
"${sanitized[@]}" -m pytest -q tests/kernels tests/calls
ringcoll run -n 3 "${sanitized[@]}" -m pytest -q -p no:cacheprovider --with-mpi tests/ranks \
    --ignore=tests/ranks/{horovod,jax,torch,calls/test_gradients.py} -k "not numpy"
