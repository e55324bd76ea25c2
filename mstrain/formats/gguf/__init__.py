"""llama.cpp's GGUF files: decoders with their tokenizers, and LoRA adapters."""
