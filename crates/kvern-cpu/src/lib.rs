//! kvern's CPU backend: AVX-512 VNNI, AVX2 and NEON kernels on a thread pool.
