//! The extensions, and the choice of code for one.

#[cfg(target_arch = "x86_64")]
use super::amx::Amx;
#[cfg(target_arch = "aarch64")]
use super::i8mm::I8mm;
#[cfg(target_arch = "x86_64")]
use super::x86_dots::{Avx512Bw, AvxVnni};

/// Instructions that products use in place of those of their [`super::Isa`].
#[derive(Debug, Clone, Copy)]
pub enum Extension {
    None,
    /// Over AVX-512. It has a product of its own, and no [`super::ByteDots`].
    #[cfg(target_arch = "x86_64")]
    Amx(Amx),
    /// Over AVX2: Intel since Alder Lake.
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    /// Over AVX2: the first AVX-512, which lacks much that `fearless_simd` asks of that level.
    #[cfg(target_arch = "x86_64")]
    SkylakeX(Avx512Bw<false>),
    /// The same with VNNI.
    #[cfg(target_arch = "x86_64")]
    CascadeLake(Avx512Bw<true>),
    /// Over NEON.
    #[cfg(target_arch = "aarch64")]
    I8mm(I8mm),
}

/// Evaluates `$body` with `$dots` the [`super::ByteDots`] of an extension, or else of `$simd`. The
/// constant `$wide` is how many of its registers hold the `2 * LANES` rows of a tile.
macro_rules! with_byte_dots {
    ($simd:expr, $extension:expr, |$dots:ident, $wide:ident| $body:expr) => {
        match $extension {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Extension::AvxVnni($dots) => with_byte_dots!(@ $wide = 2, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Extension::SkylakeX($dots) => with_byte_dots!(@ $wide = 1, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Extension::CascadeLake($dots) => with_byte_dots!(@ $wide = 1, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Extension::I8mm($dots) => with_byte_dots!(@ $wide = 2, $body),
            _ => {
                let $dots = $crate::isa::Plain($simd);
                with_byte_dots!(@ $wide = 2, $body)
            }
        }
    };
    (@ $wide:ident = $value:literal, $body:expr) => {{
        const $wide: usize = $value;
        $body
    }};
}
pub(crate) use with_byte_dots;
