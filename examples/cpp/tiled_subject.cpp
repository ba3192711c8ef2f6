// A sweep's subject for bare attention, with every feature of the forward pass, in three precisions.
#include <parity.h>

#include <iostream>
#include <string>

#include "tiled_attention.h"

using namespace example;

namespace {

// An array of heads in any of the layouts, such as "blhd".
struct Heads {
  std::string layout;
  int heads, length, features;
  std::vector<float> data;

  float* row(int sample, int head, int position) {
    std::size_t index = 0;
    for (char axis : layout) {
      if (axis == 'b') index = index * samples() + sample;
      if (axis == 'l') index = index * length + position;
      if (axis == 'h' || axis == 'e') index = index * heads + head;
    }
    return &data[index * features];
  }
  std::size_t samples() const { return data.size() / (static_cast<std::size_t>(heads) * length * features); }

  parity::Shape shape() const {
    parity::Shape lengths;
    for (char axis : layout)
      lengths.push_back(axis == 'b' ? samples() : axis == 'l' ? length : axis == 'h' ? heads : axis == 'd' ? features : heads * features);
    return lengths;
  }
};

Heads read_heads(const parity::Case& c, const std::string& name, const std::string& layout, int heads, int features) {
  const auto array = c.read(name);
  return {layout, heads, static_cast<int>(array.shape[layout.find('l')]), features, array.data};
}

template <class T>
std::vector<T> read_optional(const parity::Case& c, const std::string& name) {
  return c.has(name) ? c.read<T>(name).data : std::vector<T>{};
}

Options read_options(const parity::Case& c, Precision precision) {
  Options options{c.get<int>("head_dim"), c.get<int>("value_head_dim")};
  options.scale = c.get<float>("scale", 1 / std::sqrt(static_cast<float>(options.head_dim)));
  options.softcap = c.get<float>("softcap");
  options.causal = c.get<bool>("is_causal");
  options.precision = precision;
  // sliding_window counts the query's own key, and the two sides do not. The tighter limit holds.
  const int window = c.get<int>("sliding_window") - 1;
  const auto tighter = [window](int side) { return side < 0 || window < 0 ? std::max(side, window) : std::min(side, window); };
  options.window_left = tighter(c.get<int>("window_left"));
  options.window_right = tighter(c.get<int>("window_right"));
  return options;
}

int run(parity::Case& c, const Options& options) {
  const int heads = c.get<int>("num_heads"), kv_heads = c.get<int>("num_kv_heads");
  const int sequences = std::max(1, c.get<int>("batch"));
  const bool packed = c.get<bool>("cu_seqlens_q"), paged = c.get<bool>("block_table");
  const bool aligned_to_end = c.get<std::string>("causal_align") == "bottom_right";
  const auto layout = c.get<std::string>("head_layout");
  std::string cache_layout = layout;
  if (paged) {  // the page comes first, in place of the sample
    cache_layout.erase(std::remove(cache_layout.begin(), cache_layout.end(), 'b'), cache_layout.end());
    cache_layout.insert(0, "b");
  }
  Heads q = read_heads(c, "q", layout, heads, options.head_dim);
  Heads k = read_heads(c, "k", cache_layout, kv_heads, options.head_dim);
  Heads v = read_heads(c, "v", cache_layout, kv_heads, options.value_dim);
  Heads y{c.get<std::string>("output_layout", layout), heads, q.length, options.value_dim,
          std::vector<float>(q.data.size() / options.head_dim * options.value_dim)};
  Heads lse{layout.find('b') == layout.npos ? "hl" : "bhl", heads, q.length, 1, std::vector<float>(q.data.size() / options.head_dim)};

  const auto query_starts = read_optional<int>(c, "cu_seqlens_q"), key_starts = read_optional<int>(c, "cu_seqlens_k");
  const auto key_lengths = read_optional<int>(c, "key_lengths"), pages = read_optional<int>(c, "block_table");
  const auto slopes = read_optional<float>(c, "alibi_slopes"), sinks = read_optional<float>(c, "sinks");
  auto mask = read_optional<float>(c, "attn_mask");  // [L, S]
  if (c.get<std::string>("attn_mask") == "bool")
    for (float& entry : mask) entry = entry != 0 ? 0 : -infinity;

  for (int sequence = 0; sequence < sequences; ++sequence) {
    // Packed sequences are all in one sample.
    const int sample = packed ? 0 : sequence, first_query = packed ? query_starts[sequence] : 0;
    const int queries = packed ? query_starts[sequence + 1] - first_query : q.length;
    const int first_key = key_starts.empty() ? 0 : key_starts[sequence];
    int keys = key_starts.empty() ? k.length : key_starts[sequence + 1] - first_key;
    if (!key_lengths.empty()) keys = key_lengths[sequence];

    for (int head = 0; head < heads; ++head) {
      const int kv_head = head / (heads / kv_heads);
      Cache cache;
      for (int j = 0; j < keys; ++j) {
        const int store = paged ? pages[sequence * (pages.size() / sequences) + j / k.length] : sample;
        const int slot = paged ? j % k.length : first_key + j;
        cache.keys.push_back(k.row(store, kv_head, slot));
        cache.values.push_back(v.row(store, kv_head, slot));
      }
      for (int i = 0; i < queries; ++i) {
        Query query{q.row(sample, head, first_query + i), aligned_to_end ? i + keys - queries : i};
        if (!mask.empty()) query.mask = &mask[static_cast<std::size_t>(i) * k.length];
        if (!slopes.empty()) query.slope = slopes[head];
        if (!sinks.empty()) query.sink = sinks[head];
        *lse.row(sample, head, first_query + i) = attend(options, query, cache, y.row(sample, head, first_query + i));
      }
    }
  }
  if (c.has("expected.y")) return c.compare("y", y.data) ? 0 : 1;  // a generated case, which needs no Python
  c.write("y", y.data, y.shape());
  if (c.get<bool>("lse")) c.write("lse", lse.data, lse.shape());
  return 0;
}

int compute(parity::Case& c) {
  const auto precision = precision_named(c.get<std::string>("precision"));
  if (!precision || c.get<bool>("gradients")) return parity::unsupported;
  return run(c, read_options(c, *precision));
}

}  // namespace

int main(int argc, char** argv) try {
  return parity::serve(argc, argv, compute);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
