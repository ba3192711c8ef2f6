// Attention as fused kernels compute it: the keys go by in tiles, and an online softmax keeps a running maximum, a
// running sum and a running output, so no row of scores is ever whole. Nothing here knows about parity.h.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "rounding.h"

namespace example {

constexpr int tile_size = 16;

struct Options {
  int head_dim = 0, value_dim = 0;
  float scale = 1;
  float softcap = 0;  // 0 for none
  bool causal = false;
  int window_left = -1, window_right = -1;  // -1 for no limit
  Precision precision = Precision::float32;
};

// One query of one head, and all that is particular to it.
struct Query {
  const float* features;
  int position;                 // the key at which it stands
  const float* mask = nullptr;  // added to its scores; -infinity hides a key
  float slope = 0;              // ALiBi's
  float sink = -infinity;       // one more score, without a value
};

// The keys and values of one head of one sequence. They need not lie together, as in a paged cache.
struct Cache {
  std::vector<const float*> keys, values;
};

inline bool is_visible(const Options& options, int position, int key) {
  if (options.causal && key > position) return false;
  if (options.window_left >= 0 && key < position - options.window_left) return false;
  return options.window_right < 0 || key <= position + options.window_right;
}

inline float score(const Options& options, const Query& query, const Cache& cache, int key) {
  float product = 0;
  for (int d = 0; d < options.head_dim; ++d) product += query.features[d] * cache.keys[key][d];
  float result = product * options.scale;
  if (options.softcap > 0) result = options.softcap * std::tanh(result / options.softcap);
  result -= query.slope * static_cast<float>(std::abs(query.position - key));
  if (query.mask) result += query.mask[key];
  return is_visible(options, query.position, key) ? result : -infinity;
}

// Writes the query's output, and returns the logarithm of its softmax's denominator.
inline float attend(const Options& options, const Query& query, const Cache& cache, float* output) {
  const int keys = static_cast<int>(cache.keys.size());
  float highest = query.sink;
  float total = highest > -infinity ? 1.0f : 0.0f;  // the sum of exp(score - highest) so far
  std::vector<float> mixed(options.value_dim);      // the same sum, with each term times its value

  for (int first = 0; first < keys; first += tile_size) {
    const int count = std::min(tile_size, keys - first);
    std::array<float, tile_size> scores{};
    float new_highest = highest;
    for (int j = 0; j < count; ++j) {
      scores[j] = score(options, query, cache, first + j);
      new_highest = std::max(new_highest, scores[j]);
    }
    if (new_highest == -infinity) continue;  // every key so far is hidden

    // What has been summed is relative to the old maximum.
    const float rescale = std::exp(highest - new_highest);
    total *= rescale;
    for (float& value : mixed) value *= rescale;
    highest = new_highest;

    for (int j = 0; j < count; ++j) {
      const float weight = std::exp(scores[j] - highest);
      total += weight;
      const float stored = round_to(options.precision, weight);  // a 16-bit matrix unit takes it in its own type
      for (int d = 0; d < options.value_dim; ++d) mixed[d] += stored * cache.values[first + j][d];
    }
  }

  const float inverse = total > 0 ? 1 / total : 0;  // a query that sees no key gives zeros
  for (int d = 0; d < options.value_dim; ++d) output[d] = round_to(options.precision, mixed[d] * inverse);
  return highest + std::log(total);
}

}  // namespace example
