//! Properties of the row codecs and of the page layout, on arbitrary input.

use kvern_formats::{
    BlockFormat, BlockScale, CacheLayout, CacheType, Encoding, PAGE_TOKENS, PageLayout, Side,
    qjl_signs,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

fn row_types() -> impl Strategy<Value = CacheType> {
    select(CacheType::ALL.iter().copied().filter(|ty| !ty.is_sealed()).collect::<Vec<_>>())
}

fn block_types() -> impl Strategy<Value = (CacheType, &'static BlockFormat)> {
    let format = |&ty: &CacheType| {
        if let Encoding::Blocks(format) = ty.encoding() { Some((ty, format)) } else { None }
    };
    select(CacheType::ALL.iter().filter_map(format).collect::<Vec<_>>())
}

fn sides() -> impl Strategy<Value = Side> {
    select(vec![Side::Key, Side::Value])
}

fn encode(ty: CacheType, row: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0xaa; ty.row_bytes(row.len()).unwrap()];
    ty.encode_row(row, &mut bytes).unwrap();
    bytes
}

fn round_trip(ty: CacheType, row: &[f32], qjl: bool) -> Vec<f32> {
    let mut decoded = vec![f32::NAN; row.len()];
    ty.decode_row(&encode(ty, row), &mut decoded, qjl).unwrap();
    decoded
}

fn length(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum::<f32>().sqrt()
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    length(&a.iter().zip(b).map(|(a, b)| a - b).collect::<Vec<_>>())
}

proptest! {
    #![proptest_config(ProptestConfig {
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_bits_at_all_encode_to_finite_values(ty in row_types(), bits in vec(any::<u32>(), 1..600)) {
        let row: Vec<f32> = bits.into_iter().map(f32::from_bits).collect();
        prop_assert!(round_trip(ty, &row, true).iter().all(|value| value.is_finite()));
    }

    #[test]
    fn any_bits_at_all_seal_to_finite_values(
        ty in select(vec![CacheType::Kv6, CacheType::Kv4, CacheType::Kv3, CacheType::Kv2]),
        side in sides(),
        bits in vec(any::<u32>(), PAGE_TOKENS * 32),
    ) {
        let rows: Vec<f32> = bits.into_iter().map(|bits| kvern_formats::to_f16(f32::from_bits(bits)).to_f32()).collect();
        let layout = PageLayout::new(ty, side, 1, 32).unwrap();
        let (mut page, mut values) = (vec![0; layout.page_bytes()], [0.0; 32]);
        layout.seal(&mut page, 0, &rows, 0, None);
        for row in 0..PAGE_TOKENS {
            layout.read_row(&page, row, &mut values);
            prop_assert!(values.iter().all(|value| value.is_finite()));
        }
    }

    #[test]
    fn the_loss_is_bounded_at_any_scale(ty in row_types(), row in vec(-1.0f32..1.0, 512), exponent in -5..10) {
        let row: Vec<f32> = row.iter().map(|value| value * 2f32.powi(exponent)).collect();
        let bound = match ty.bits() { 3 => 0.26, 4 => 0.15, _ => 0.008 };
        prop_assert!(distance(&round_trip(ty, &row, false), &row) <= bound * length(&row));
    }

    #[test]
    fn a_short_row_encodes_as_if_padded_with_zeros((ty, format) in block_types(), row in vec(-9.0f32..9.0, 1..600)) {
        let mut padded = row.clone();
        padded.resize(row.len().next_multiple_of(format.values), 0.0);
        prop_assert_eq!(encode(ty, &row), encode(ty, &padded));
    }

    #[test]
    fn packing_keeps_every_code((_, format) in block_types(), codes in vec(any::<u8>(), 256), d in 0..0x7c00u16, bit: bool) {
        let codes: Vec<u8> = codes[..format.values].iter().map(|code| code >> (8 - format.bits)).collect();
        let scale = BlockScale { d: half::f16::from_bits(d), residual: bit && format.residual_offset.is_some() };
        let (mut block, mut unpacked) = (vec![0xff; format.bytes], vec![0; format.values]);
        format.pack(&codes, scale, &mut block);
        prop_assert_eq!(format.unpack(&block, &mut unpacked), scale);
        prop_assert_eq!(unpacked, codes);
    }

    #[test]
    fn rotations_keep_lengths_and_invert(ty in select(CacheType::ALL), side in sides(), row in vec(-9.0f32..9.0, 256)) {
        let rotation = PageLayout::new(ty, side, 1, 256).unwrap().rotation();
        let mut values = row.clone();
        rotation.forward(&mut values);
        prop_assert!((length(&values) / length(&row) - 1.0).abs() < 1e-5);
        rotation.inverse(&mut values);
        prop_assert!(distance(&values, &row) < 1e-5 * length(&row));
    }

    #[test]
    fn a_page_holds_what_the_published_row_does(
        ty in row_types(), side in sides(), index in 0..PAGE_TOKENS, row in vec(-9.0f32..9.0, 240),
    ) {
        // At this head size a page adds no rotation to the codec's own.
        let layout = PageLayout::new(ty, side, 3, 80).unwrap();
        let (mut page, mut stored) = (vec![0x3b; layout.page_bytes()], vec![0.0; 240]);
        layout.write_row(&mut page, index, &row);
        layout.write_row(&mut page, index ^ 1, &[5.0; 240]);
        layout.write_row(&mut page, index ^ 4, &[-7.0; 240]);
        layout.read_row(&page, index, &mut stored);
        prop_assert_eq!(stored, round_trip(ty, &row, false));
    }

    #[test]
    fn the_residual_bit_moves_a_row_along_its_error(row in vec(-1.0f32..1.0, 128)) {
        let (plain, corrected) = (round_trip(CacheType::Q4Polar, &row, false), round_trip(CacheType::Q4Polar, &row, true));
        let mut shift: Vec<f32> = corrected.iter().zip(&plain).map(|(a, b)| a - b).collect();
        let along: f32 = shift.iter().zip(row.iter().zip(&plain)).map(|(shift, (x, y))| shift * (x - y)).sum();
        prop_assert!(along > -5e-3);
        // In the rotated domain the shift is ±d·t/256.
        PageLayout::new(CacheType::Q4Polar, Side::Key, 1, 128).unwrap().rotation().forward(&mut shift);
        let size = shift[0] * qjl_signs()[0];
        prop_assert!((size.abs() * 256.0 / length(&row) - 1.0).abs() < 2e-3);
        prop_assert!(shift.iter().zip(qjl_signs()).all(|(shift, sign)| (shift * sign - size).abs() < 1e-5));
    }
}

#[test]
fn a_row_of_zeros_comes_back_as_zeros() {
    for &ty in CacheType::ALL.iter().filter(|ty| !ty.is_sealed()) {
        assert_eq!(round_trip(ty, &[0.0; 256], false), [0.0; 256], "{ty}");
    }
}

#[test]
fn wrong_sizes_and_names_are_errors() {
    let message = |result: Result<(), kvern_formats::Error>| result.unwrap_err().to_string();
    assert_eq!(
        message(CacheType::Tbq3_0.encode_row(&[0.0; 33], &mut [0; 14])),
        "a tbq3_0 row of 33 values takes 28 bytes, not 14"
    );
    assert_eq!(
        message(CacheType::Kv4.decode_row(&[0; 16], &mut [0.0; 32], false)),
        "kv4 codes whole pages, not single rows"
    );
    assert!(
        message("q4".parse::<CacheType>().map(drop))
            .starts_with("unknown cache type \"q4\": choose one of f32, f16")
    );
    assert!(
        message(CacheLayout::new(CacheType::F16, CacheType::F16, 1, 513).map(drop))
            .ends_with("not 1 of size 513")
    );
}

#[test]
fn padding_shows_in_a_pages_size() {
    let bytes = |ty, kv_heads, head_size| {
        PageLayout::new(ty, Side::Key, kv_heads, head_size).unwrap().page_bytes()
    };
    assert_eq!(bytes(CacheType::Tbq4K, 5, 64), 2 * 130 * 128);
    assert_eq!(bytes(CacheType::Q4Polar, 3, 80), 2 * 82 * 128);
    assert_eq!(bytes(CacheType::F16, 3, 80), 3 * 80 * 2 * 128);
    // Codes of 96 columns, row scales and a mean for each head; the units take one more line.
    assert_eq!(bytes(CacheType::Kv4, 3, 80), 3 * (96 * 64 + 128 + 96 * 2) + 64);
}

/// Saved states hold these bytes, so the layout and the levels may never change.
#[test]
fn a_six_bit_code_is_the_top_of_its_level_and_lies_in_two_words() {
    let Encoding::Sealed(format) = CacheType::Kv6.encoding() else { panic!("kv6 is sealed") };
    assert_eq!([0, 1, 31, 32, 63].map(|code| format.level(code)), [2, 6, 126, -126, -2]);

    // Code 21 of a run is in byte 1 of words 2 and 5. For values, row 53 is in the second run.
    for (side, row, column, words) in [
        (Side::Key, 7, 21, [2 * PAGE_TOKENS + 7, 5 * PAGE_TOKENS + 7]),
        (Side::Value, 53, 7, [(6 + 2) * 32 + 7, (6 + 5) * 32 + 7]),
    ] {
        let layout = PageLayout::new(CacheType::Kv6, side, 1, 32).unwrap();
        let mut page = vec![0; layout.page_bytes()];
        page[4 * words[0] + 1] = 0b1011_0000;
        page[4 * words[1] + 1] = 0b0000_1000;
        assert_eq!(layout.code(&page, row, column), 0b10_1011, "{side:?}");
    }
}
