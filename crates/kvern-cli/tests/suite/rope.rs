//! llama.cpp's RoPE flags.

use crate::support::*;

const QWEN: &str = "-m testdata/families/qwen3/model.gguf --device cpu -t 1";
const YARN: &str = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768";

#[test]
fn the_flags_of_qwens_card_give_the_longer_context() {
    let printed = kvern(&format!("run {QWEN} -c 131072 {YARN} -p Hello -n 2")).succeeds();
    printed.assert_logged("up to 131072 tokens");
    assert!(!printed.log.contains("may go astray"), "{}", printed.log);
    kvern(&format!("chat {QWEN} {YARN}")).succeeds().assert_logged("up to 131072 tokens");
    kvern(&format!("plan {QWEN} {YARN}")).succeeds().assert_logged("trained for 131072 tokens");
    let no_rope = "-m testdata/families/rwkv6qwen2/model.gguf";
    kvern(&format!("bench {no_rope} {YARN}")).fails_with(&["has no RoPE"]);
}

#[test]
fn each_flag_changes_the_perplexity_unless_it_asks_for_the_models_own() {
    let perplexity = |flags: &str| {
        let words = format!("perplexity {QWEN} -f docs/models.md -c 64 --chunks 1 -o json {flags}");
        kvern(&words).succeeds().json()["ppl"].as_f64().unwrap()
    };
    let plain = perplexity("");
    let unset = "--rope-freq-base 0 --rope-freq-scale 0 --yarn-orig-ctx 0 --yarn-ext-factor -1 \
                 --yarn-attn-factor -1 --yarn-beta-slow -1 --yarn-beta-fast -1";
    assert_eq!(perplexity(unset), plain);
    assert_eq!(perplexity("--rope-scaling none --rope-scale 4"), plain);

    let linear = perplexity("--rope-scale 4");
    assert_eq!(perplexity("--rope-scale 2 --rope-freq-scale 0.25"), linear);
    assert_eq!(perplexity("--rope-freq-scale 0.5 --rope-scale 4"), linear);
    assert_eq!(perplexity(&format!("{YARN} --yarn-ext-factor 0")), linear);

    let mut seen = vec![plain, linear];
    for flag in [
        "",
        "--rope-freq-base 500",
        "--yarn-orig-ctx 1024",
        "--yarn-attn-factor 1.2",
        "--yarn-beta-slow 16",
        "--yarn-beta-fast 512",
    ] {
        let found = perplexity(&format!("{YARN} {flag}"));
        assert!(!seen.contains(&found), "{flag} changes nothing");
        seen.push(found);
    }
}

#[test]
fn bad_values_are_refused_by_name() {
    for (flag, value) in [
        ("--rope-scaling", "longrope"),
        ("--rope-scale", "0"),
        ("--rope-freq-scale", "-1"),
        ("--rope-freq-base", "nan"),
        ("--yarn-orig-ctx", "-1"),
        ("--yarn-ext-factor", "2"),
        ("--yarn-attn-factor", "inf"),
        ("--yarn-beta-fast", "0"),
    ] {
        kvern(&format!("run {QWEN} -p Hello {flag} {value}")).fails_with(&[flag]);
    }
}
