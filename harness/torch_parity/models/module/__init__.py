"""Any torch module or function as the reference, and any model of transformers."""
