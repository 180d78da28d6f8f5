// What the tracer's kernels call. It includes no header of torch's, so that a build takes seconds.

#include <stdint.h>

#ifdef __AVX512F__
#ifndef __clang__
#pragma GCC target("prefer-vector-width=512")
#endif
#endif

// Apart, since a compiler takes far longer over one long function than over many short ones.
#define KERNEL static __attribute__((noinline)) void
#define INLINE static inline __attribute__((always_inline))

typedef void (*Multiply)(int threads, int64_t batch, int64_t rows, int64_t columns, int64_t depth,
                         int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                         float* out, const float* left, const float* right);

// glibc has vector forms of these, which its header declares only under -ffast-math.
#if defined(__x86_64__) && defined(__GLIBC__) && __GLIBC_MINOR__ >= 35 && !defined(__clang__)
#define HAS_VECTOR_FORM __attribute__((const, simd("notinbranch")))
#else
#define HAS_VECTOR_FORM __attribute__((const))
#endif
#define FROM_LIBM(name)                                        \
  extern "C" float name##f(float) noexcept HAS_VECTOR_FORM;    \
  extern "C" double name(double) noexcept HAS_VECTOR_FORM;     \
  namespace math {                                             \
  INLINE float name(float x) { return ::name##f(x); }          \
  INLINE double name(double x) { return ::name(x); }           \
  }
#define BUILT_IN(name)                                             \
  namespace math {                                                 \
  INLINE float name(float x) { return __builtin_##name##f(x); }    \
  INLINE double name(double x) { return __builtin_##name(x); }     \
  }
FROM_LIBM(asinh) FROM_LIBM(cos) FROM_LIBM(exp) FROM_LIBM(expm1) FROM_LIBM(log) FROM_LIBM(log1p)
FROM_LIBM(log2) FROM_LIBM(sin) FROM_LIBM(sinh) FROM_LIBM(tanh)
BUILT_IN(ceil) BUILT_IN(fabs) BUILT_IN(floor) BUILT_IN(rint) BUILT_IN(sqrt)

extern "C" float powf(float, float) noexcept HAS_VECTOR_FORM;

namespace math {
INLINE float pow(float x, float y) { return powf(x, y); }
INLINE double pow(double x, double y) { return __builtin_pow(x, y); }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
}

template <class T> INLINE T pick(bool is_first, T first, T second) {
  return is_first ? first : second;
}

// Given a branch, the compiler would move a call of `exp` into it, and then not vectorise the loop.
INLINE float pick(bool is_first, float first, float second) {
  union { float value; int32_t bits; } a{first}, b{second};
  const int32_t mask = -int32_t(is_first);
  a.bits = (a.bits & mask) | (b.bits & ~mask);
  return a.value;
}

template <class T> INLINE T larger(T a, T b) { return pick((a > b) | (a != a), a, b); }
template <class T> INLINE T smaller(T a, T b) { return pick((a < b) | (a != a), a, b); }
template <class T> INLINE T magnitude(T x) { return x < 0 ? -x : x; }
INLINE float magnitude(float x) { return math::fabs(x); }
INLINE double magnitude(double x) { return math::fabs(x); }

template <class T> INLINE T sum(const T* terms, int64_t count) {
  T total = 0;
  if (count < 8) {
    for (int64_t i = 0; i < count; i++) total += terms[i];
    return total;
  }
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; i++) total += terms[i];
  return total;
}

// A dead unit's moments would decay into denormal numbers, which a CPU is very slow on.
namespace math {
template <class T> INLINE T flushed(T x) { return pick(magnitude(x) < T(1e-35), T(0), x); }
}

// As in Python, for a positive divisor.
INLINE int64_t modulo(int64_t a, int64_t b) { return a % b + (a % b < 0) * b; }
INLINE int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b < 0); }
