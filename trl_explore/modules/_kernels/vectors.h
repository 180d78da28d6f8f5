// The SIMD vectors that the kernels share.

#include <algorithm>
#include <cstdint>
#include <vector>

namespace {

#ifdef __AVX512F__
constexpr int LANES = 16;  // Floats in a vector.
#else
constexpr int LANES = 8;
#endif
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t IntVec __attribute__((vector_size(4 * LANES)));

inline Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
inline void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

// Zeroed floats that begin on a vector's boundary.
struct Scratch {
  std::vector<Vec> vectors;
  explicit Scratch(int64_t floats) : vectors((floats + LANES - 1) / LANES) {}
  float* data() { return reinterpret_cast<float*>(vectors.data()); }
};

// exp(y) = 2^n exp(f), with |f| <= ln(2) / 2 and a Taylor series that is exact to float32 there.
inline Vec sigmoid(Vec x) {
  const Vec limit = Vec{} + 80.0f;
  Vec y = -x;
  y = y > limit ? limit : y;
  y = y < -limit ? -limit : y;
  const IntVec biased = __builtin_convertvector(y * 1.44269504f + 127.5f, IntVec);
  const Vec n = __builtin_convertvector(biased - 127, Vec);
  const Vec f = y - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = Vec{} + 1.0f / 5040;
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * f + term;
  return 1.0f / (1.0f + series * (Vec)(biased << 23));
}

}  // namespace
