/* A thread's floating-point mode must not change a result. _runtime/float_mode.py is the twin. */
#pragma once

#include <fenv.h>
#include <stdbool.h>
#include <stdint.h>

/* True if it has switched. The caller then gives `previous` back to fesetenv. */
static inline bool use_default_float_mode(fenv_t *previous) {
#ifdef __x86_64__
    /* Switching takes a fifth of a small call, and looking takes next to nothing. */
    enum { SSE_FLAGS = 0x3F, SSE_DEFAULT = 0x1F80, X87_DEFAULT = 0x37F };
    uint16_t x87;
    __asm__ volatile("fnstcw %0" : "=m"(x87));
    if ((__builtin_ia32_stmxcsr() & ~SSE_FLAGS) == SSE_DEFAULT && x87 == X87_DEFAULT) return false;
#endif
    fegetenv(previous);
    fesetenv(FE_DFL_ENV);
    return true;
}
