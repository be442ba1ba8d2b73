//! Intel's AMX: eight *tile registers* of 16 rows of 16 words, and an instruction that multiplies
//! two of them, as bf16, into a third. Rust has no stable intrinsics for it.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;

use fearless_simd::Avx512;

/// Made only by [`Self::detect`].
#[derive(Debug, Clone, Copy)]
pub struct Amx(Avx512);

impl Amx {
    /// The rows of a tile register, and the words in each.
    pub const SIDE: usize = 16;
    /// The words of a tile register.
    pub const WORDS: usize = Self::SIDE * Self::SIDE;

    pub fn detect(simd: Avx512) -> Option<Self> {
        const BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has the instruction.
        let features = unsafe { __cpuid_count(7, 0) }.edx;
        (features & BF16_AND_TILE == BF16_AND_TILE && is_permitted()).then_some(Self(simd))
    }

    pub fn simd(self) -> Avx512 {
        self.0
    }

    /// Sets up this thread's tile registers.
    pub fn tile_registers(self) -> TileRegisters {
        // The palette, each register's bytes in a row (as 16 bits), and each register's rows.
        let mut shapes = [0u8; 64];
        shapes[0] = 1;
        for register in 0..8 {
            shapes[16 + 2 * register] = 4 * Self::SIDE as u8;
            shapes[48 + register] = Self::SIDE as u8;
        }
        // SAFETY: the token proves AMX, and the instruction reads those 64 bytes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &shapes, options(readonly, nostack)) };
        TileRegisters(PhantomData)
    }
}

/// Linux saves the tile registers only for a process that has asked it to.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// The tile registers of the thread that made this, which it cannot leave. A thread must have one
/// at a time.
pub struct TileRegisters(PhantomData<*const ()>);

impl TileRegisters {
    /// Adds the products of 32 tokens and 32 features to `sums[32 tokens][32 features]`.
    ///
    /// Each word of the operands is a pair of bf16, and each step takes 16 pairs. `tokens` are two
    /// of `[steps][16 tokens][16 pairs]`, and `weights` is `[steps][16 pairs][32 features]`.
    #[inline]
    pub fn add_block(&mut self, tokens: [&[u32]; 2], weights: &[u32], sums: &mut [f32]) {
        let steps = weights.len() / (2 * Amx::WORDS);
        assert!(steps > 0 && tokens.iter().all(|tokens| tokens.len() >= steps * Amx::WORDS));
        assert!(sums.len() >= 4 * Amx::WORDS);
        // SAFETY: the registers are set up on this thread. Each load and store takes 16 rows of 64
        // bytes, and the assertions cover them all. Tokens are loaded with the hint that keeps
        // them from pushing the weights out of the nearest cache.
        unsafe {
            asm!(
                "tileloadd tmm0, [{sums} + {wide}]",
                "tileloadd tmm1, [{sums} + {wide} + 64]",
                "tileloadd tmm2, [{sums} + {wide} + 2048]",
                "tileloadd tmm3, [{sums} + {wide} + 2112]",
                "2:",
                "tileloaddt1 tmm4, [{first} + {narrow}]",
                "tileloadd tmm6, [{weights} + {wide}]",
                "tdpbf16ps tmm0, tmm4, tmm6",
                "tileloadd tmm7, [{weights} + {wide} + 64]",
                "tdpbf16ps tmm1, tmm4, tmm7",
                "tileloaddt1 tmm5, [{second} + {narrow}]",
                "tdpbf16ps tmm2, tmm5, tmm6",
                "tdpbf16ps tmm3, tmm5, tmm7",
                "add {first}, 1024",
                "add {second}, 1024",
                "add {weights}, 2048",
                "dec {steps}",
                "jnz 2b",
                "tilestored [{sums} + {wide}], tmm0",
                "tilestored [{sums} + {wide} + 64], tmm1",
                "tilestored [{sums} + {wide} + 2048], tmm2",
                "tilestored [{sums} + {wide} + 2112], tmm3",
                first = inout(reg) tokens[0].as_ptr() => _,
                second = inout(reg) tokens[1].as_ptr() => _,
                weights = inout(reg) weights.as_ptr() => _,
                steps = inout(reg) steps => _,
                sums = in(reg) sums.as_mut_ptr(),
                // The bytes from one row to the next.
                narrow = in(reg) 64usize,
                wide = in(reg) 128usize,
                out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                options(nostack),
            );
        }
    }
}

/// Registers that are released cost nothing when the thread is switched out.
impl Drop for TileRegisters {
    fn drop(&mut self) {
        // SAFETY: the registers were set up, so the processor has the instruction.
        unsafe { asm!("tilerelease", options(nomem, nostack)) };
    }
}
