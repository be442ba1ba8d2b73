//! kvern's GPU backend for Metal, Vulkan and DX12.
