//! A local LLM inference engine with a compressed KV cache.
