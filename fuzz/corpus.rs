//! Starts a target's corpus, so that no seed has to be kept in the repository.

use std::fs;
use std::path::Path;

/// libFuzzer reads the corpus after a target's `init` has called this.
pub fn seed(seeds: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(env!("CARGO_BIN_NAME"));
    fs::create_dir_all(&corpus).unwrap();
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
    }
}
