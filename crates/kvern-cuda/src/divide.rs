//! Division by a number that is known when a kernel is loaded.
//!
//! NVIDIA's assembler spends some twenty instructions on a division, even by a literal power of two.
//! This is Granlund and Montgomery's method ("Division by Invariant Integers using Multiplication").

/// PTX that does the work of `div.u32 quotient, dividend, divisor`, whose operands are registers.
pub(crate) fn instructions(quotient: &str, dividend: &str, divisor: u32) -> String {
    if divisor.is_power_of_two() {
        return format!("shr.u32 {quotient}, {dividend}, {};", divisor.ilog2());
    }
    let (factor, shift) = factor_and_shift(divisor);
    format!(
        "{{ .reg .u32 high, rest; mul.hi.u32 high, {dividend}, {factor}; \
         sub.u32 rest, {dividend}, high; shr.u32 rest, rest, 1; add.u32 rest, rest, high; \
         shr.u32 {quotient}, rest, {shift}; }}"
    )
}

/// For a divisor that is no power of two. The factor is the low 32 bits of one that has 33.
fn factor_and_shift(divisor: u32) -> (u32, u32) {
    let shift = divisor.ilog2();
    let excess = (2 << shift) - u64::from(divisor);
    (((excess << 32) / u64::from(divisor) + 1) as u32, shift)
}

#[cfg(test)]
mod tests {
    use super::factor_and_shift;

    #[test]
    fn the_factors_divide_exactly() {
        let divisors = (3..2000).chain([65_535, 1_000_003, u32::MAX / 2, u32::MAX]);
        for divisor in divisors.filter(|divisor| !divisor.is_power_of_two()) {
            let (factor, shift) = factor_and_shift(divisor);
            let last_multiple = u32::MAX / divisor * divisor;
            for dividend in [0, divisor - 1, divisor, last_multiple - 1, last_multiple, u32::MAX] {
                let high = ((u64::from(dividend) * u64::from(factor)) >> 32) as u32;
                let quotient = ((dividend - high) / 2 + high) >> shift;
                assert_eq!(quotient, dividend / divisor, "{dividend} / {divisor}");
            }
        }
    }
}
