// The search of an episodic memory, fused for a CPU: no table of distances is ever written.
//
// Each SIMD lane holds one entry of the memory. All arrays are contiguous float32.

#include <cmath>
#include <limits>

#include "vectors.h"

namespace {

enum Metric { SQUARED, TEMPORAL, RATIO };  // As in functional/distances.py.
constexpr float FAR = std::numeric_limits<float>::infinity();

inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }

inline Vec root(Vec x) {
  for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

inline Vec distances(int64_t metric, const Vec* entries, const float* query, int64_t width) {
  const int64_t half = width / 2;
  Vec first{}, second{};
  for (int64_t i = 0; i < half; ++i) {
    const Vec a = entries[i] - query[i], b = entries[half + i] - query[half + i];
    first = metric == TEMPORAL ? larger(first, a) : first + a * a;
    second += b * b;
  }
  if (width % 2) {
    const Vec last = entries[width - 1] - query[width - 1];
    second += last * last;
  }
  if (metric == SQUARED) return first + second;
  return metric == TEMPORAL ? first + root(second) : first / (root(second) + 1e-6f);
}

// Keep each lane's `count` least values, in order.
inline void insert(Vec* least, int64_t count, Vec value) {
  for (int64_t k = 0; k < count; ++k) {
    const Vec kept = least[k];
    least[k] = kept < value ? kept : value;
    value = larger(kept, value);
  }
}

}  // namespace

// A query sees the entries whose time is after its `oldest`, and not after its `now`.
extern "C" void search(int64_t threads, int64_t rows, int64_t steps, int64_t slots, int64_t width,
                       int64_t count, int64_t metric, const float* queries, const float* entries,
                       const float* times, const float* oldest, const float* now, float* found) {
#pragma omp parallel for num_threads(threads) if (rows * steps * slots > 1 << 16)
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<Vec> block(width), least(steps * count, Vec{} + FAR);
    for (int64_t first = 0; first < slots; first += LANES) {
      Vec when{};
      float earliest = FAR, latest = -FAR;
      for (int lane = 0; lane < LANES; ++lane) {
        const int64_t slot = row * slots + std::min(first + lane, slots - 1);
        for (int64_t i = 0; i < width; ++i) block[i][lane] = entries[slot * width + i];
        when[lane] = first + lane < slots ? times[slot] : FAR;
        earliest = std::min(earliest, times[slot]), latest = std::max(latest, times[slot]);
      }
      for (int64_t t = 0, step = row * steps; t < steps; ++t, ++step) {
        if (latest <= oldest[step] || earliest > now[step]) continue;
        const Vec apart = distances(metric, block.data(), queries + step * width, width);
        const IntVec is_seen = (when > oldest[step]) & (when <= now[step]);
        insert(&least[t * count], count, is_seen ? apart : Vec{} + FAR);
      }
    }
    for (int64_t t = 0; t < steps; ++t) {
      float* values = reinterpret_cast<float*>(&least[t * count]);
      std::partial_sort_copy(values, values + count * LANES, found + (row * steps + t) * count,
                             found + (row * steps + t + 1) * count);
    }
  }
}
