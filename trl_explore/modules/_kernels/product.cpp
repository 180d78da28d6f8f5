// Matrix products of the sizes that small networks have, where BLAS spends long in setting up.
//
// A panel of the right side is copied so that it is contiguous, and a tile of the result stays in
// registers while the panel goes by. Each entry is summed in one order, whatever the threads.

#include "vectors.h"

namespace {

constexpr int MOST_VECTORS = LANES == 16 ? 4 : 2;  // In a panel's row. Six rows fill the registers.
constexpr int PANEL_DEPTH = 128;                   // A panel then fits in the first cache.
constexpr int64_t FEWEST_OF_A_THREAD = 1 << 19;    // Multiplications that are worth waking one.
constexpr int64_t FEWEST_ROWS_OF_A_THREAD = 24;

struct Matrix {
  const float* first;
  int64_t down, across;
  Matrix from(int64_t row, int64_t column) const {
    return {first + row * down + column * across, down, across};
  }
};

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, IntVec{__VA_ARGS__})
#endif

// Interleaving the upper half of the rows with the lower, once for each bit of LANES, transposes.
inline void transpose(Vec (&rows)[LANES]) {
  for (int done = 1; done < LANES; done *= 2) {
    Vec mixed[LANES];
    for (int row = 0; row < LANES / 2; row++) {
      const Vec a = rows[row], b = rows[row + LANES / 2];
#ifdef __AVX512F__
      mixed[2 * row] = SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      mixed[2 * row + 1] = SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
#else
      mixed[2 * row] = SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * row + 1] = SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
#endif
    }
    for (int row = 0; row < LANES; row++) rows[row] = mixed[row];
  }
}

// Copy up to LANES columns into every `gap`-th vector of a panel, with zeros beyond them.
void pack(Matrix right, int depth, int columns, Vec* panel, int gap) {
  int k = 0;
  if (right.across == 1 && columns == LANES)
    for (; k < depth; k++) panel[k * gap] = load(right.from(k, 0).first);
  if (right.down == 1)
    for (; k + LANES <= depth; k += LANES) {
      Vec square[LANES];
      for (int j = 0; j < LANES; j++) square[j] = j < columns ? load(right.from(k, j).first) : Vec{};
      transpose(square);
      for (int j = 0; j < LANES; j++) panel[(k + j) * gap] = square[j];
    }
  for (; k < depth; k++) {
    float* row = reinterpret_cast<float*>(panel + k * gap);
    store(row, Vec{});
    for (int j = 0; j < columns; j++) row[j] = *right.from(k, j).first;
  }
}

template <int VECTORS>
void tiles(Matrix left, const Vec* panel, int64_t rows, int depth, int columns, float* out,
           int64_t width, bool adds) {
  constexpr int ROWS = VECTORS < MOST_VECTORS ? 8 : 6;
  for (int64_t top = 0; top < rows; top += ROWS) {
    const float* given[ROWS];  // The last row stands in for those beyond it.
    for (int r = 0; r < ROWS; r++) given[r] = left.from(std::min(top + r, rows - 1), 0).first;
    Vec sums[ROWS][VECTORS] = {};
    for (int k = 0; k < depth; k++)
      for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECTORS; v++)
          sums[r][v] += given[r][k * left.across] * panel[k * VECTORS + v];
    const bool is_whole = top + ROWS <= rows && columns == VECTORS * LANES;
    float edge[ROWS][VECTORS * LANES];
    for (int r = 0; r < ROWS; r++)
      for (int v = 0; v < VECTORS; v++) {
        float* to = is_whole ? out + (top + r) * width + v * LANES : &edge[r][v * LANES];
        store(to, is_whole && adds ? load(to) + sums[r][v] : sums[r][v]);
      }
    for (int r = 0; !is_whole && r < std::min<int64_t>(ROWS, rows - top); r++) {
      float* to = out + (top + r) * width;
      for (int j = 0; j < columns; j++) to[j] = adds ? to[j] + edge[r][j] : edge[r][j];
    }
  }
}

// It fills the columns from `column` up to `end`.
void product(Matrix left, Matrix right, float* out, int64_t rows, int64_t width, int64_t inner,
             int64_t column, int64_t end) {
  Vec panel[PANEL_DEPTH * MOST_VECTORS];
  for (; column < end; column += MOST_VECTORS * LANES)
    for (int64_t k = 0; k < inner; k += PANEL_DEPTH) {
      const int columns = std::min<int64_t>(MOST_VECTORS * LANES, end - column);
      const int depth = std::min<int64_t>(PANEL_DEPTH, inner - k);
      const int vectors = (columns + LANES - 1) / LANES;
      for (int v = 0; v < vectors; v++)
        pack(right.from(k, column + v * LANES), depth, std::min(LANES, columns - v * LANES),
             panel + v, vectors);
      const auto run = vectors == MOST_VECTORS ? tiles<MOST_VECTORS>
                       : vectors == 1          ? tiles<1>
                       : vectors == 2          ? tiles<2>
                                               : tiles<MOST_VECTORS - 1>;
      run(left.from(0, k), panel, rows, depth, columns, out + column, width, k > 0);
    }
}

}  // namespace

// Both sides come with their three strides. The result is contiguous.
extern "C" void multiply(int threads, int64_t batch, int64_t rows, int64_t columns, int64_t depth,
                         int64_t left_step, int64_t left_down, int64_t left_across,
                         int64_t right_step, int64_t right_down, int64_t right_across, float* out,
                         const float* left, const float* right) {
  constexpr int64_t WIDTH = MOST_VECTORS * LANES;
  const int64_t all = batch * rows, panels = (columns + WIDTH - 1) / WIDTH;
  // Threads that share the rows each copy all panels, which pays only if the rows are many.
  const bool by_columns = batch == 1 && rows <= columns && panels >= threads;
  const int64_t most = by_columns ? panels : all / FEWEST_ROWS_OF_A_THREAD;
  const auto take = [=](int64_t share, int64_t shares) {
    if (by_columns)
      return product({left, left_down, left_across}, {right, right_down, right_across}, out, rows,
                     columns, depth, panels * share / shares * WIDTH,
                     std::min(columns, panels * (share + 1) / shares * WIDTH));
    for (int64_t first = all * share / shares, end = all * (share + 1) / shares; first < end;) {
      const int64_t which = first / rows, row = first % rows;
      const int64_t count = std::min(rows - row, end - first);
      product({left + which * left_step + row * left_down, left_down, left_across},
              {right + which * right_step, right_down, right_across}, out + first * columns, count,
              columns, depth, 0, columns);
      first += count;
    }
  };
  const int64_t worthwhile = all * columns * depth / FEWEST_OF_A_THREAD;
  const int64_t shares = std::min({int64_t(threads), most, worthwhile});
  if (shares < 2) return take(0, 1);
#pragma omp parallel for num_threads(threads)
  for (int64_t share = 0; share < shares; share++) take(share, shares);
}
