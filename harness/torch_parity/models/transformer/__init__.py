"""Multi-head attention, Transformer layers and their stacks, GPT-2 and Llama."""
