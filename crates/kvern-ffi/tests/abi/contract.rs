//! What programs that are already compiled rely on.

use std::collections::BTreeSet;
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::process::Command;

use kvern_ffi::*;

use crate::support::string;

const HEADER: &str = include_str!("../../include/kvern.h");

#[test]
fn the_versions_are_the_headers_and_the_crates() {
    assert!(HEADER.contains(&format!("#define KVERN_ABI_VERSION {}", kvern_abi_version())));
    assert_eq!(string(kvern_version()), env!("CARGO_PKG_VERSION"));
}

#[test]
#[cfg_attr(not(unix), ignore = "it needs nm")]
fn the_shared_library_exports_exactly_the_headers_functions() {
    let code = HEADER.lines().filter(|line| !line.trim_start().starts_with("//"));
    let declared = code.filter_map(|line| line[line.find("kvern_")?..].split('(').next());
    let declared: BTreeSet<_> = declared.collect();

    // Cargo builds the library beside this test.
    let name = format!("{DLL_PREFIX}kvern_ffi{DLL_SUFFIX}");
    let library = std::env::current_exe().unwrap().with_file_name(name);
    let (flags, prefix) = match cfg!(target_vendor = "apple") {
        true => (["-g", "-U"], "_"),
        false => (["--dynamic", "--defined-only"], ""),
    };
    let listing = Command::new("nm").args(flags).arg(library).output().expect("nm is installed");
    assert!(listing.status.success(), "{}", String::from_utf8_lossy(&listing.stderr));
    let listing = String::from_utf8(listing.stdout).unwrap();
    let symbols = listing.lines().filter_map(|line| line.split(' ').next_back());
    let exported = symbols.map(|symbol| symbol.strip_prefix(prefix).unwrap_or(symbol));

    assert!(declared.contains("kvern_generate"));
    assert_eq!(exported.collect::<BTreeSet<_>>(), declared);
}

/// Checks a struct's fields by offset, and that the last one ends it: a field that was added in
/// padding would not change the size, by which versions are told apart.
macro_rules! assert_layout {
    ($name:ident, $size:literal, $($field:ident $offset:literal)+) => {
        let value: $name = crate::support::blank();
        $(assert_eq!(std::mem::offset_of!($name, $field), $offset, stringify!($field));)+
        assert_eq!([size_of::<$name>(), 0 $(+ size_of_val(&value.$field))+], [$size; 2]);
    };
}

#[test]
#[cfg(target_pointer_width = "64")]
fn the_structs_keep_the_layouts_of_version_1() {
    assert_layout!(KvernDeviceInfo, 40,
        size 0 name 8 description 16 memory_bytes 24 kind 32 shares_host_memory 36);
    assert_layout!(KvernMessage, 32, size 0 role 8 content 16 content_length 24);
    assert_layout!(KvernSessionOptions, 64,
        size 0 key_type 8 value_type 16 context 24 step_tokens 32 gpu_layers 40
        mixture_step_tokens 48 draft_tokens 56);
    assert_layout!(KvernSessionInfo, 64, size 0 context 8 layers 16 gpu_layers 24 fallback_ops 32
        weight_bytes 40 cache_bytes 48 scratch_bytes 56);
    assert_layout!(KvernSavedInfo, 24, size 0 tokens 8 bytes 16);
    assert_layout!(KvernGenerateOptions, 64, size 0 max_tokens 8 seed 16 temperature 24 top_p 28
        min_p 32 repeat_penalty 36 repeat_last_n 40 top_k 48 flags 52 on_progress 56);
    assert_layout!(KvernSummary, 64, size 0 prompt_tokens 8 reused_tokens 16 generated_tokens 24
        prompt_seconds 32 decode_seconds 40 seed 48 stop 56 reserved 60);
}

#[test]
fn the_constants_keep_the_values_of_version_1() {
    let counting = [
        "OK FAILED INVALID_ARGUMENT BUFFER_TOO_SMALL UNSUPPORTED MODEL_ERROR DEVICE_ERROR \
         OUT_OF_MEMORY CONTEXT_FULL STATE_ERROR BUSY PANIC",
        "KIND_OTHER KIND_CPU KIND_DISCRETE_GPU KIND_INTEGRATED_GPU KIND_SOFTWARE_GPU",
        "STOP_OTHER STOP_END STOP_MAX_TOKENS STOP_CONTEXT_FULL STOP_CANCELLED",
    ];
    let flags = [
        (1, "TOKENIZE_ADD_SPECIAL"),
        (2, "TOKENIZE_PARSE_SPECIAL"),
        (1, "CHAT_ADD_GENERATION_PROMPT"),
        (1, "GENERATE_CONTINUATION"),
        (1, "DECODE_QJL"),
    ];
    for (value, name) in counting.iter().flat_map(|names| names.split(' ').enumerate()).chain(flags)
    {
        let definition = format!("#define KVERN_{name} {value}");
        assert!(HEADER.lines().any(|line| line == definition), "{definition}");
    }
}
