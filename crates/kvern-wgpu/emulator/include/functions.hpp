// Metal's functions of numbers, vectors and atomics.
#pragma once
#include "vectors.hpp"

namespace metal {

// Applies a function to each component.
#define EACH_COMPONENT(name)                                            \
    template <class T, int N> INLINE vec<T, N> name(vec<T, N> values) { \
        for (int i = 0; i < N; i++) values[i] = name(values[i]);        \
        return values;                                                  \
    }
#define OF_FLOAT(name, value)                  \
    INLINE float name(float x) { return value; } \
    EACH_COMPONENT(name)
OF_FLOAT(abs, __builtin_fabsf(x))
OF_FLOAT(floor, __builtin_floorf(x))
OF_FLOAT(rint, __builtin_rintf(x))
OF_FLOAT(sqrt, __builtin_sqrtf(x))
OF_FLOAT(rsqrt, 1 / __builtin_sqrtf(x))
OF_FLOAT(exp, __builtin_expf(x))
OF_FLOAT(exp2, __builtin_exp2f(x))
OF_FLOAT(log, __builtin_logf(x))
OF_FLOAT(sign, (x > 0) - (x < 0))
// As under Metal's fast math, where it overflows into a NaN for a large argument.
OF_FLOAT(tanh, (exp(2 * x) - 1) / (exp(2 * x) + 1))

INLINE uint popcount(uint bits) { return __builtin_popcount(bits); }
EACH_COMPONENT(popcount)

INLINE uint extract_bits(uint word, uint offset, uint count) {
    return uint((word >> offset) & ((1ull << count) - 1));
}

template <class T> INLINE T min(T a, Same<T> b) { return __builtin_elementwise_min(a, b); }
template <class T> INLINE T max(T a, Same<T> b) { return __builtin_elementwise_max(a, b); }
template <class T> INLINE T fma(T a, Same<T> b, Same<T> c) { return a * b + c; }
template <class T> INLINE T select(T if_not, Same<T> if_so, bool condition) { return condition ? if_so : if_not; }

template <class T, int N> INLINE vec<T, N> min(vec<T, N> a, Same<vec<T, N>> b) {
    return a.of(__builtin_elementwise_min(a.all, b.all));
}

template <class T, int N> INLINE vec<T, N> max(vec<T, N> a, Same<vec<T, N>> b) {
    return a.of(__builtin_elementwise_max(a.all, b.all));
}

template <class T> INLINE T clamp(T value, Same<T> low, Same<T> high) { return min(max(value, low), high); }

template <class T, int N> INLINE vec<T, N> select(vec<T, N> if_not, Same<vec<T, N>> if_so, vec<bool, N> condition) {
    for (int i = 0; i < N; i++) if_not[i] = condition[i] ? if_so[i] : if_not[i];
    return if_not;
}

template <class T, int N> INLINE T dot(vec<T, N> a, Same<vec<T, N>> b) {
    T sum = 0;
    for (int i = 0; i < N; i++) sum += a[i] * b[i];
    return sum;
}

template <class T, int COLUMNS, int ROWS> INLINE matrix<T, ROWS, COLUMNS> transpose(matrix<T, COLUMNS, ROWS> m) {
    matrix<T, ROWS, COLUMNS> turned;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; i++) turned[i % ROWS][i / ROWS] = m[i / ROWS][i % ROWS];
    return turned;
}

// One thread runs at a time, and gives way only at a barrier.
struct atomic_uint {
    uint value;
};
enum memory_order { memory_order_relaxed };

INLINE uint atomic_load_explicit(const atomic_uint* from, memory_order) { return from->value; }
INLINE void atomic_store_explicit(atomic_uint* to, uint value, memory_order) { to->value = value; }

#define ATOMIC(name, op)                                                                \
    INLINE uint atomic_fetch_##name##_explicit(atomic_uint* to, uint value, memory_order) { \
        const uint old = to->value;                                                     \
        to->value = old op value;                                                       \
        return old;                                                                     \
    }
ATOMIC(add, +)
ATOMIC(and, &)
ATOMIC(or, |)

}  // namespace metal
