//! The one source of the numbers that the kernels and the host must agree on.
//!
//! `kernels/generated.cuh` is written from them by this module's test, which otherwise fails when
//! that file is out of date: run it with `KVERN_WRITE_CUDA_HEADER=1` after a change.

/// Declares an enum that the kernels know too, under the same names in capitals.
macro_rules! shared_enum {
    ($(#[$about:meta])* $name:ident { $($(#[$variant_about:meta])* $variant:ident,)+ }) => {
        $(#[$about])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[allow(clippy::enum_variant_names, reason = "in the kernels, all variants share one scope")]
        pub(crate) enum $name {
            $($(#[$variant_about])* $variant,)+
        }

        impl $name {
            #[allow(dead_code, reason = "only the header needs it of most")]
            pub const ALL: &[Self] = &[$(Self::$variant),+];
        }
    };
}
pub(crate) use shared_enum;

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use kvern_formats::{
        Activation, Gating, IQ4_LEVELS, MAX_HEAD_SIZE, MAX_MAGNITUDE, Mixture, PAGE_TOKENS, Router,
        SCALE_TRIALS, SINK_TOKENS, STRIP_COLUMNS, ScaleRule, WeightType,
    };

    use crate::plan::{
        Family, Finish, GateKind, MAX_SEALED_LAYERS, MAX_TARGETS, RING_DEPTH, StreamStep,
        activation_code,
    };
    use crate::tiles::{Codes, Scaling, TILE_COLUMNS, TILE_ROWS};

    /// `SixBits` as `SIX_BITS`.
    fn in_capitals(name: &str) -> String {
        let mut capitals = String::new();
        for (letter, next) in name.chars().zip(name.chars().skip(1).chain([' '])) {
            capitals.push(letter.to_ascii_uppercase());
            capitals.extend((letter.is_lowercase() && next.is_uppercase()).then_some('_'));
        }
        capitals
    }

    fn enumeration(name: &str, values: impl Iterator<Item = (String, usize)>) -> String {
        let lines: String =
            values.map(|(name, value)| format!("    {name} = {value},\n")).collect();
        format!("\nenum {name} : u32 {{\n{lines}}};\n")
    }

    fn variants<T: Copy + Debug>(name: &str, all: &[T], code: impl Fn(T) -> usize) -> String {
        enumeration(
            name,
            all.iter().map(|&value| (in_capitals(&format!("{value:?}")), code(value))),
        )
    }

    fn header() -> String {
        let mut text =
            "// Written by the test in `src/header.rs`. Do not edit it.\n#pragma once\n\n"
                .to_owned();
        for (name, value) in [
            ("PAGE_TOKENS", PAGE_TOKENS),
            ("SINK_TOKENS", SINK_TOKENS),
            ("BLOCK_TOKENS", kvern_formats::BLOCK_TOKENS),
            ("PAGE_BLOCKS", kvern_formats::PAGE_BLOCKS),
            ("STRIP_COLUMNS", STRIP_COLUMNS),
            ("MAX_HEAD_SIZE", MAX_HEAD_SIZE),
            ("TRIALS", SCALE_TRIALS.len()),
            ("TILE_ROWS", TILE_ROWS),
            ("TILE_COLUMNS", TILE_COLUMNS),
            ("MAX_TARGETS", MAX_TARGETS),
            ("RING_DEPTH", RING_DEPTH),
            ("MAX_EXPERTS", Mixture::MAX_EXPERTS),
            ("FEW_TOKENS", kvern_ops::Batch::FEW_TOKENS),
            ("MAX_SEALED_LAYERS", MAX_SEALED_LAYERS),
            ("MAX_TOP_K", kvern_ops::TopK::MAX_COUNT),
            ("MAX_TAPS", kvern_ops::Convolve::MAX_TAPS),
        ] {
            text += &format!("constexpr u32 {name} = {value};\n");
        }
        for (name, value) in [
            ("MAX_MAGNITUDE", MAX_MAGNITUDE),
            ("GELU_LINEAR", Activation::GELU_FACTORS[0]),
            ("GELU_CUBIC", Activation::GELU_FACTORS[1]),
            ("CLAMPED_SLOPE", Gating::CLAMPED_SLOPE),
            ("LEAST_SCORE_SUM", Router::LEAST_SUM),
            ("LEAST_MATCH", kvern_ops::Streams::LEAST_MATCH),
        ] {
            text += &format!("constexpr float {name} = {value:e}f;\n");
        }
        text += "\n// The levels of the IQ4 types plus 128, four in each word.\n";
        for (index, levels) in IQ4_LEVELS.as_chunks::<4>().0.iter().enumerate() {
            let word = u32::from_le_bytes(levels.map(|level| level as u8 ^ 128));
            text += &format!("constexpr u32 IQ4_BYTES_{index} = {word:#x};\n");
        }

        let types = WeightType::ALL.iter().map(|ty| (ty.name().to_owned(), ty.ggml_id() as usize));
        let rules = [
            ScaleRule::AbsMax,
            ScaleRule::SignedMax,
            ScaleRule::Rms,
            ScaleRule::Length,
            ScaleRule::Polar,
        ];
        [
            text,
            enumeration("GgufType", types),
            variants("Codes", Codes::ALL, |value| value as usize),
            variants("Scaling", Scaling::ALL, |value| value as usize),
            variants("Finish", Finish::ALL, |value| value as usize),
            variants("GateKind", GateKind::ALL, |value| value as usize),
            variants("Activation", Activation::ALL, activation_code),
            variants("Family", Family::ALL, |value| value as usize),
            variants("StreamStep", StreamStep::ALL, |value| value as usize),
            variants("ScaleRule", &rules, |value| value as usize),
        ]
        .concat()
    }

    #[test]
    fn the_kernels_header_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/generated.cuh");
        if kvern_ops::gpu::is_set("KVERN_WRITE_CUDA_HEADER") {
            std::fs::write(path, header()).unwrap();
        }
        assert_eq!(
            std::fs::read_to_string(path).unwrap(),
            header(),
            "run this test with KVERN_WRITE_CUDA_HEADER=1, and then scripts/build/compile_cuda.py"
        );
    }
}
