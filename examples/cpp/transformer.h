// Attention and the Transformer layers in plain C++, as torch.nn defines them. Nothing here knows about parity.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "rounding.h"

namespace example {

enum class Activation { relu, gelu, gelu_tanh, gelu_quick, silu };

struct Config {
  int heads = 1;
  bool causal = false;
  bool norm_first = false;
  Activation activation = Activation::relu;
  float eps = 1e-5f;
  Precision precision = Precision::float32;

  // Sums run in float. Every result that would go to memory is rounded to `precision`.
  float store(float x) const { return round_to(precision, x); }
};

// [batch, length, width], row-major.
struct Tensor {
  int batch = 0, length = 0, width = 0;
  std::vector<float> data = std::vector<float>(static_cast<std::size_t>(batch) * length * width);

  float* row(int b, int i) { return &data[(static_cast<std::size_t>(b) * length + i) * width]; }
  const float* row(int b, int i) const { return &data[(static_cast<std::size_t>(b) * length + i) * width]; }
};

struct Linear {
  std::vector<float> weight, bias;  // [out, in] and [out]
};

struct Norm {
  std::vector<float> weight, bias;
};

struct Attention {
  Linear q, k, v, o;
};

struct Layer {
  Attention self_attn, cross_attn;  // an encoder layer has no cross_attn and no norm3
  Linear linear1, linear2;
  Norm norm1, norm2, norm3;
};

// Added to the scores; -infinity hides a key. Either may be empty.
struct Mask {
  std::vector<float> pairs, padding;  // [queries, keys] and [batch, keys]
};

inline float dot(const float* a, const float* b, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

inline Tensor linear(const Config& config, const Linear& layer, const Tensor& x) {
  Tensor y{x.batch, x.length, static_cast<int>(layer.bias.size())};
  for (int b = 0; b < x.batch; ++b)
    for (int i = 0; i < x.length; ++i)
      for (int out = 0; out < y.width; ++out)
        y.row(b, i)[out] = config.store(dot(x.row(b, i), &layer.weight[out * x.width], x.width) + layer.bias[out]);
  return y;
}

inline void softmax(const Config& config, std::vector<float>& scores) {
  const float highest = *std::max_element(scores.begin(), scores.end());
  float total = 0;
  for (float& score : scores) total += score = std::exp(score - highest);
  for (float& score : scores) score = config.store(score / total);
}

inline Tensor attention(const Config& config, const Attention& weights, const Tensor& query, const Tensor& key,
                        const Tensor& value, const Mask& mask = {}) {
  const Tensor q = linear(config, weights.q, query);
  const Tensor k = linear(config, weights.k, key);
  const Tensor v = linear(config, weights.v, value);
  const int head_dim = q.width / config.heads, keys = k.length;
  const float scale = 1 / std::sqrt(static_cast<float>(head_dim));

  Tensor mixed{q.batch, q.length, q.width};
  std::vector<float> scores(keys);
  for (int b = 0; b < q.batch; ++b) {
    for (int head = 0; head < config.heads; ++head) {
      const int first = head * head_dim;  // a head owns the features from here on
      for (int i = 0; i < q.length; ++i) {
        for (int j = 0; j < keys; ++j) {
          float score = dot(q.row(b, i) + first, k.row(b, j) + first, head_dim) * scale;
          if (!mask.pairs.empty()) score += mask.pairs[i * keys + j];
          if (!mask.padding.empty()) score += mask.padding[b * keys + j];
          scores[j] = config.causal && j > i ? -infinity : config.store(score);
        }
        softmax(config, scores);
        for (int d = first; d < first + head_dim; ++d) {
          float sum = 0;
          for (int j = 0; j < keys; ++j) sum += scores[j] * v.row(b, j)[d];
          mixed.row(b, i)[d] = config.store(sum);
        }
      }
    }
  }
  return linear(config, weights.o, mixed);
}

inline Tensor layer_norm(const Config& config, const Norm& norm, Tensor x) {
  for (int b = 0; b < x.batch; ++b) {
    for (int i = 0; i < x.length; ++i) {
      float* row = x.row(b, i);
      float sum = 0, squares = 0;
      for (int e = 0; e < x.width; ++e) sum += row[e];
      const float mean = sum / x.width;
      for (int e = 0; e < x.width; ++e) squares += (row[e] - mean) * (row[e] - mean);
      const float variance = squares / x.width;
      const float deviation = std::sqrt(variance + config.eps);
      for (int e = 0; e < x.width; ++e)
        row[e] = config.store((row[e] - mean) / deviation * norm.weight[e] + norm.bias[e]);
    }
  }
  return x;
}

inline float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::gelu: return 0.5f * x * (1 + std::erf(x * 0.70710678f));
    case Activation::gelu_tanh: return 0.5f * x * (1 + std::tanh(0.79788456f * (x + 0.044715f * x * x * x)));
    case Activation::gelu_quick: return x / (1 + std::exp(-1.702f * x));
    case Activation::silu: return x / (1 + std::exp(-x));
    default: return std::max(x, 0.0f);
  }
}

inline Tensor feed_forward(const Config& config, const Layer& layer, const Tensor& x) {
  Tensor hidden = linear(config, layer.linear1, x);
  for (float& value : hidden.data) value = config.store(activate(config.activation, value));
  return linear(config, layer.linear2, hidden);
}

// A branch with its skip connection and its norm.
template <class Branch>
Tensor sublayer(const Config& config, const Norm& norm, const Tensor& x, Branch branch) {
  Tensor y = branch(config.norm_first ? layer_norm(config, norm, x) : x);
  for (std::size_t i = 0; i < y.data.size(); ++i) y.data[i] = config.store(y.data[i] + x.data[i]);
  return config.norm_first ? y : layer_norm(config, norm, y);
}

inline Tensor self_attention(const Config& config, const Layer& layer, const Tensor& x, const Mask& mask) {
  return sublayer(config, layer.norm1, x, [&](const Tensor& h) { return attention(config, layer.self_attn, h, h, h, mask); });
}

inline Tensor encoder_layer(const Config& config, const Layer& layer, const Tensor& input, const Mask& mask = {}) {
  const Tensor x = self_attention(config, layer, input, mask);
  return sublayer(config, layer.norm2, x, [&](const Tensor& h) { return feed_forward(config, layer, h); });
}

inline Tensor decoder_layer(const Config& config, const Layer& layer, const Tensor& target, const Tensor& memory,
                            const Mask& target_mask = {}, const Mask& memory_mask = {}) {
  Config cross = config;
  cross.causal = false;
  Tensor x = self_attention(config, layer, target, target_mask);
  x = sublayer(config, layer.norm2, x,
               [&](const Tensor& h) { return attention(cross, layer.cross_attn, h, memory, memory, memory_mask); });
  return sublayer(config, layer.norm3, x, [&](const Tensor& h) { return feed_forward(config, layer, h); });
}

}  // namespace example
