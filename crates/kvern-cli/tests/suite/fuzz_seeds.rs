//! The bodies of two fuzz targets, on their seeds. The third is among `kvern-model`'s tests.

#[path = "../../../../fuzz/checks/flags.rs"]
mod flags;
#[path = "../../../../fuzz/checks/saved_state.rs"]
mod saved_state;

use crate::support::root;

#[test]
fn whole_command_lines_parse_and_no_flag_panics() {
    let accepted = Vec::from_iter(flags::seeds().iter().map(|seed| flags::check(seed)));
    assert_eq!(accepted[..5], [true; 5]);
    assert!(accepted.len() > 100 && accepted.contains(&false));
    assert!(!flags::check(b"run\0-\xff\x1b[2J"));
}

#[test]
fn saved_states_are_restored_unless_their_numbers_are_not_finite() {
    let testdata = root().join("testdata");
    for mut seed in saved_state::seeds(&testdata) {
        assert!(saved_state::check(&testdata, &seed), "case {}", seed[0]);
        seed[1..5].fill(0xff);
        assert!(!saved_state::check(&testdata, &seed), "case {}", seed[0]);
    }
}
