// Runs a GGUF in llama.cpp, and exports its logits, hidden states and traces as a case.
//
//   export MODEL.gguf FOLDER [--no-flash] [--no-blas] [--traces] TOKEN_ID...
#include <ggml-backend.h>
#include <llama.h>
#include <parity.h>

#include <iostream>
#include <regex>
#include <string>
#include <vector>

namespace {

struct Export {
  parity::Case c;
  bool traces = false;
  int layers = 0;

  // transformers' number for the hidden state that a node holds, or 0. The last one is after the final norm.
  int state_number(const std::string& node) const {
    if (node == "result_norm") return layers;
    const int number = node.rfind("l_out-", 0) == 0 ? std::stoi(node.substr(6)) + 1 : 0;
    return number < layers ? number : 0;
  }
};

// llama.cpp first asks whether we want a node, and calls again once that is computed.
bool on_node(ggml_tensor* node, bool ask, void* user) {
  static const std::regex named_by_llama("[A-Za-z_]+(-[0-9]+)?");  // not "node_12", and no view of another
  Export& e = *static_cast<Export*>(user);
  const int state = e.state_number(node->name);
  const bool is_trace = e.traces && std::regex_match(node->name, named_by_llama);
  if (!(state || is_trace) || node->type != GGML_TYPE_F32 || !ggml_is_contiguous(node)) return !ask;
  if (ask) return true;

  std::vector<float> values(ggml_nelements(node));
  ggml_backend_tensor_get(node, values.data(), 0, ggml_nbytes(node));
  // ggml lists the fastest axis first.
  if (state) e.c.write("hidden_states." + std::to_string(state), values, {1, node->ne[1], node->ne[0]});
  if (is_trace) e.c.trace(node->name, values, {node->ne[2], node->ne[1], node->ne[0]});
  return true;
}

// From 32 tokens on, a BLAS backend takes the matrix products, and does not round their inputs to int8.
void without_blas() {
  if (const ggml_backend_reg_t blas = ggml_backend_reg_by_name("BLAS")) ggml_backend_unload(blas);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: export MODEL.gguf FOLDER [--no-flash] [--no-blas] [--traces] ID...");
  Export e{parity::Case::fresh(argv[2])};
  e.c.set("include", std::filesystem::absolute(argv[1]).generic_string());
  llama_context_params options = llama_context_default_params();
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  std::vector<llama_token> ids;
  for (const std::string word : std::vector<const char*>(argv + 3, argv + argc)) {
    if (word == "--no-flash") options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    else if (word == "--no-blas") without_blas();
    else if (word == "--traces") e.traces = true;
    else ids.push_back(std::stoi(word));
  }
  const int length = static_cast<int>(ids.size());

  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) throw std::runtime_error("the model cannot be loaded");
  e.layers = llama_model_n_layer(model);
  options.n_ctx = options.n_batch = options.n_ubatch = length;  // one pass, so that each node has every token
  options.cb_eval = on_node;
  options.cb_eval_user_data = &e;
  llama_context* context = llama_init_from_model(model, options);

  std::vector<std::int8_t> wants_logits(length, 1);
  llama_batch batch = llama_batch_get_one(ids.data(), length);
  batch.logits = wants_logits.data();
  if (!context || llama_decode(context, batch)) throw std::runtime_error("the model cannot run on these tokens");
  e.c.write("input_ids", ids, {1, length});
  e.c.write("logits", llama_get_logits(context), {1, length, llama_vocab_n_tokens(llama_model_get_vocab(model))});
  llama_free(context);
  llama_model_free(model);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
