//! The instruction sets, and which of them this processor has.

use fearless_simd::Fallback;
#[cfg(target_arch = "aarch64")]
use fearless_simd::Neon;
#[cfg(target_arch = "x86_64")]
use fearless_simd::{Avx2, Avx512};

/// An instruction set that this processor has: a value exists only when it does.
#[derive(Debug, Clone, Copy)]
pub struct Level(pub(crate) Token);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// Made only when the processor has the dot-product extension too.
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Fallback),
}

impl Level {
    /// Every level that this processor can run, best first. The last is always `portable`.
    pub fn available() -> Vec<Self> {
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::new().as_avx512().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::new().as_avx2().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            fearless_simd::Level::new()
                .as_neon()
                .filter(|_| std::arch::is_aarch64_feature_detected!("dotprod"))
                .map(Token::Neon),
            Some(Token::Portable(Fallback::new())),
        ];
        tokens.into_iter().flatten().map(Self).collect()
    }

    /// `avx512`, `avx2`, `neon` or `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "neon",
            Token::Portable(_) => "portable",
        }
    }
}
