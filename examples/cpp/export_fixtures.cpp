// Computes small cases with transformer.h and writes them in the classic layout: export_fixtures FOLDER
#include <parity.h>

#include <iostream>
#include <random>
#include <string>

#include "transformer.h"

using namespace example;

namespace {

struct Spec {
  const char* name;
  int batch, queries, keys, width, hidden;  // a batch of 0 is unbatched
  Config config;
  enum Masks { none, boolean, additive } masks = none;
  float size = 1;  // of the inputs
};

// Draws each array, writes it, and hands it to the model.
class Export {
 public:
  Export(const std::filesystem::path& root, const Spec& spec) : spec_(spec), case_(parity::Case::fresh(root / spec.name)) {
    const char* activations[] = {"relu", "gelu", "gelu_tanh", "gelu_quick", "silu"};
    case_.set("num_heads", spec.config.heads);
    if (spec.config.causal) case_.set("is_causal", true);
    if (spec.config.norm_first) case_.set("norm_first", true);
    if (spec.config.activation != Activation::relu) case_.set("activation", activations[static_cast<int>(spec.config.activation)]);
  }

  void mha() {
    const Attention weights{linear("w_q.npz/"), linear("w_k.npz/"), linear("w_v.npz/"), linear("w_o.npz/")};
    const Tensor q = input("q", spec_.queries), k = input("k", spec_.keys), v = input("v", spec_.keys);
    write("y", attention(spec_.config, weights, q, k, v, mask("attn_mask", "key_padding_mask", spec_.keys)));
  }

  void encoder() {
    const Layer layer{projections("attn.npz/"), {},
                      linear("ff.npz/1.0.", spec_.width, spec_.hidden), linear("ff.npz/1.2.", spec_.hidden, spec_.width),
                      norm("ff.npz/0.gamma", "ff.npz/0.beta"), norm("ff.npz/2.gamma", "ff.npz/2.beta"), {}};
    const Tensor x = input("x", spec_.queries);
    write("y", encoder_layer(spec_.config, layer, x, mask("attn_mask", "key_padding_mask", spec_.queries)));
  }

  void decoder() {
    const Layer layer{projections("self_attn.npz/"), projections("mha_attn.npz/"),
                      linear("ff.npz/0.", spec_.width, spec_.hidden), linear("ff.npz/2.", spec_.hidden, spec_.width),
                      norm("norm1.npz/weight", "norm1.npz/bias"), norm("norm2.npz/weight", "norm2.npz/bias"),
                      norm("norm3.npz/weight", "norm3.npz/bias")};
    const Tensor target = input("tgt", spec_.queries), memory = input("mem", spec_.keys);
    const Mask own = mask("tgt_mask", "tgt_key_padding_mask", spec_.queries);
    write("y", decoder_layer(spec_.config, layer, target, memory, own, mask("memory_mask", "memory_key_padding_mask", spec_.keys)));
  }

 private:
  // Uniform, with this mean and standard deviation. The library's distributions differ from one compiler to the next.
  std::vector<float> random(int count, float mean, float deviation) {
    std::vector<float> values(count);
    for (float& value : values) value = mean + deviation * 1.732f * (static_cast<float>(engine_() >> 8) / (1 << 23) - 1);
    return values;
  }

  void write(const std::string& name, const Tensor& x) {
    case_.write(name, x.data, spec_.batch ? parity::Shape{x.batch, x.length, x.width} : parity::Shape{x.length, x.width});
  }

  Tensor input(const std::string& name, int length) {
    const Tensor x{samples(), length, spec_.width, random(samples() * length * spec_.width, 0, spec_.size)};
    write(name, x);
    return x;
  }

  Linear linear(const std::string& prefix) { return linear(prefix, spec_.width, spec_.width); }

  Linear linear(const std::string& prefix, int in, int out) {
    const Linear layer{random(out * in, 0, 1 / std::sqrt(static_cast<float>(in))), random(out, 0, 0.3f * spec_.size)};
    case_.write(prefix + "weight", layer.weight, {out, in});
    case_.write(prefix + "bias", layer.bias, {out});
    return layer;
  }

  Attention projections(const std::string& prefix) {
    return {linear(prefix + "w_q."), linear(prefix + "w_k."), linear(prefix + "w_v."), linear(prefix + "w_o.")};
  }

  Norm norm(const std::string& weight, const std::string& bias) {
    const Norm values{random(spec_.width, 1, 0.3f), random(spec_.width, 0, 0.3f)};
    case_.write(weight, values.weight, {spec_.width});
    case_.write(bias, values.bias, {spec_.width});
    return values;
  }

  // Sample b is padded by b keys. The first key stays visible, so that every query sees one.
  Mask mask(const std::string& pairs, const std::string& padding, int keys) {
    if (spec_.masks == Spec::none) return {};
    Mask result{random(spec_.queries * keys, 0, 1), std::vector<float>(samples() * keys)};
    std::vector<bool> hidden(result.pairs.size()), padded(result.padding.size());
    for (std::size_t i = 0; i < hidden.size(); ++i) {
      hidden[i] = i % keys > 0 && result.pairs[i] < -0.8f;
      result.pairs[i] = hidden[i] ? -infinity : spec_.masks == Spec::boolean ? 0 : result.pairs[i];
    }
    for (std::size_t i = 0; i < padded.size(); ++i) {
      padded[i] = i % keys + i / keys >= static_cast<std::size_t>(keys);
      result.padding[i] = padded[i] ? -infinity : 0;
    }
    if (spec_.masks == Spec::boolean) case_.write(pairs, hidden, {spec_.queries, keys});
    else case_.write(pairs, result.pairs, {spec_.queries, keys});
    if (spec_.batch) case_.write(padding, padded, {spec_.batch, keys});
    return result;
  }

  int samples() const { return std::max(1, spec_.batch); }

  Spec spec_;
  parity::Case case_;
  std::mt19937 engine_;
};

// name, B, L, S, E, FF, {H, causal, pre-norm, activation}, masks, size
const Spec attentions[] = {
    {"mha/unbatched", 0, 3, 3, 8, 0, {2}},
    {"mha/batched", 5, 3, 4, 8, 0, {2}},
    {"mha/causal", 2, 4, 7, 15, 0, {3, true}},
    {"mha/boolean_masks", 3, 4, 6, 10, 0, {2}, Spec::boolean},
    {"mha/additive_mask", 0, 4, 5, 12, 0, {4}, Spec::additive},
    {"mha/large_scores", 2, 5, 9, 8, 0, {2}, Spec::none, 9},
};
const Spec encoders[] = {
    {"encoder/batched", 3, 5, 0, 9, 16, {3}},
    {"encoder/unbatched", 0, 5, 0, 9, 16, {3}},
    {"encoder/masked_gelu", 3, 6, 0, 10, 13, {2, false, true, Activation::gelu}, Spec::boolean},
    {"encoder/small_inputs", 2, 5, 0, 8, 11, {2, false, false, Activation::silu}, Spec::none, 0.003f},
};
const Spec decoders[] = {
    {"decoder/batched", 4, 8, 6, 12, 2, {6}},
    {"decoder/unbatched", 0, 8, 6, 12, 2, {6}},
    {"decoder/masked_causal", 3, 5, 7, 12, 17, {3, true, true, Activation::gelu_tanh}, Spec::additive},
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: export_fixtures FOLDER");
  for (const Spec& spec : attentions) Export(argv[1], spec).mha();
  for (const Spec& spec : encoders) Export(argv[1], spec).encoder();
  for (const Spec& spec : decoders) Export(argv[1], spec).decoder();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
