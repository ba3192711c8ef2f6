// A sweep's subject, and a native test of generated cases. It has attention, both layers, their stacks and the whole
// transformer, with masks, in three precisions.
#include <parity.h>

#include <iostream>
#include <map>
#include <string>

#include "transformer.h"

using namespace example;

namespace {

const std::map<std::string, Activation> activations{{"relu", Activation::relu},
                                                    {"gelu", Activation::gelu},
                                                    {"gelu_tanh", Activation::gelu_tanh},
                                                    {"gelu_quick", Activation::gelu_quick},
                                                    {"silu", Activation::silu}};

struct Model {
  const parity::Case& c;
  std::string kind = c.get<std::string>("kind");

  Tensor input(const std::string& name) const {
    auto [shape, data] = c.read(name);
    if (shape.size() == 2) shape.insert(shape.begin(), 1);
    return {static_cast<int>(shape[0]), static_cast<int>(shape[1]), static_cast<int>(shape[2]), data};
  }

  template <class Module>
  Module module(const std::string& name) const {
    const auto weight = c.read(name + ".weight");
    return {weight.data, c.has(name + ".bias") ? c.read(name + ".bias").data : std::vector<float>(weight.shape[0])};
  }

  Attention projections(const std::string& prefix) const {
    return {module<Linear>(prefix + "w_q"), module<Linear>(prefix + "w_k"), module<Linear>(prefix + "w_v"),
            module<Linear>(prefix + "w_o")};
  }

  Layer layer(const std::string& prefix, bool decoder) const {
    return {projections(prefix + "self_attn."), decoder ? projections(prefix + "cross_attn.") : Attention{},
            module<Linear>(prefix + "linear1"), module<Linear>(prefix + "linear2"),
            module<Norm>(prefix + "norm1"),     module<Norm>(prefix + "norm2"),
            decoder ? module<Norm>(prefix + "norm3") : Norm{}};
  }

  std::vector<float> additive(const std::string& name, const std::string& feature) const {
    std::vector<float> values = c.has(name) ? c.read(name).data : std::vector<float>{};
    if (c.get<std::string>(feature) == "bool")
      for (float& value : values) value = value != 0 ? -infinity : 0;
    return values;
  }

  Mask mask(const std::string& pairs, const std::string& padding_prefix) const {
    return {additive(pairs, "attn_mask"), additive(padding_prefix + "key_padding_mask", "key_padding_mask")};
  }

  // One layer or several, and the final norm if there is one.
  template <class Step>
  Tensor stack(const Config& config, const std::string& prefix, bool decoder, Tensor x, Step step) const {
    const bool single = kind == "encoder_layer" || kind == "decoder_layer";
    for (int n = 0; n < c.get<int>("num_layers"); ++n)
      x = step(layer(single ? "" : prefix + "layers." + std::to_string(n) + ".", decoder), x);
    return c.has(prefix + "norm.weight") ? layer_norm(config, module<Norm>(prefix + "norm"), x) : x;
  }

  Tensor encode(const Config& config, const std::string& prefix, const Tensor& x, const Mask& own) const {
    return stack(config, prefix, false, x, [&](const Layer& l, const Tensor& h) { return encoder_layer(config, l, h, own); });
  }

  Tensor decode(const Config& config, const std::string& prefix, const Tensor& memory) const {
    const Mask own = mask("tgt_mask", "tgt_"), cross = mask("memory_mask", "memory_");
    return stack(config, prefix, true, input("tgt"),
                 [&](const Layer& l, const Tensor& h) { return decoder_layer(config, l, h, memory, own, cross); });
  }

  Tensor forward(const Config& config) const {
    if (kind == "mha") return attention(config, projections(""), input("q"), input("k"), input("v"), mask("attn_mask", ""));
    if (c.has("x")) return encode(config, "", input("x"), mask("attn_mask", ""));
    if (c.has("mem")) return decode(config, "", input("mem"));
    Config encoder = config;
    encoder.causal = false;
    return decode(config, "decoder.", encode(encoder, "encoder.", input("src"), mask("src_mask", "src_")));
  }
};

int compute(parity::Case& c) {
  const auto precision = precision_named(c.get<std::string>("precision"));
  if (!precision || !c.get<bool>("batch_first") || c.has("input_ids")) return parity::unsupported;
  const Config config{c.get<int>("num_heads"),        c.get<bool>("is_causal"),
                      c.get<bool>("norm_first"),      activations.at(c.get<std::string>("activation")),
                      c.get<float>("layer_norm_eps"), *precision};
  const Tensor y = Model{c}.forward(config);
  c.write("y", y.data, c.get<int>("batch") ? parity::Shape{y.batch, y.length, y.width} : parity::Shape{y.length, y.width});
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  return parity::serve(argc, argv, compute);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
