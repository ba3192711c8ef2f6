"""llama.cpp's model files, as weights and a config in transformers' terms."""
