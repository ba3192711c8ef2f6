#include <parity.h>

#include "transformer.h"

void compute(parity::Case& c) {
  const int batch = std::max(1, c.get<int>("batch"));  // 0 means unbatched
  const int width = c.get<int>("embed_dim");
  auto input = [&](const char* name, const char* length) {
    return example::Tensor{batch, c.get<int>(length), width, c.read(name).data};
  };
  auto linear = [&](std::string name) {
    return example::Linear{c.read(name + ".weight").data, c.read(name + ".bias").data};
  };
  const example::Tensor y = example::attention(
      {c.get<int>("num_heads")}, {linear("w_q"), linear("w_k"), linear("w_v"), linear("w_o")},
      input("q", "query_len"), input("k", "key_len"), input("v", "key_len"));
  c.write("y", y.data, c.read("q").shape);
}

int main(int argc, char** argv) { return parity::serve(argc, argv, compute); }
