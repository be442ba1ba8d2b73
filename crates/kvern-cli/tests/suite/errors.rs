//! Each mistake gets one line with its cause and what to try.

use std::fs;

use crate::support::*;

#[test]
fn a_bad_command_line_is_one_line_and_nothing_else() {
    for (line, words) in [
        ("run -p a", &["-m PATH", "-hf"][..]),
        ("run -p a -m nowhere.gguf", &["nowhere.gguf", "check the path"]),
        ("run -p a -m Cargo.toml", &["Cargo.toml", "GGUF"]),
        ("run -p a -hf ./model.gguf", &["OWNER/NAME", "-m"]),
        ("run TINY", &["-p TEXT", "kvern chat"]),
        ("run TINY -p", &["--prompt", "value"]),
        ("run TINY -f nowhere.txt", &["nowhere.txt"]),
        ("run TINY -p a -ctk q9", &["q9", "kv4", "tbq3_0"]),
        ("run TINY -p a --cpu-ops soft_max", &["soft_max", "set_rows"]),
        ("run TINY -p a --device Voodoo0", &["Voodoo0", "CPU"]),
        ("run TINY -p a --kv-buffer disk", &["disk", "host"]),
        ("run TINY -p a --kv-buffer device -dev cpu", &["no layer runs on a GPU"]),
        ("run TINY -p a -c 4", &["context of 4", "raise -c"]),
        ("run TINY -p a -c 99999999999", &["99999999999"]),
        ("run TINY -p a -ub 0", &["--ubatch-size"]),
        ("run TINY -p a -t 100000", &["threads"]),
        ("run TINY -p a -n many", &["many", "whole number"]),
        ("run TINY -p a --top-p 7", &["top-p", "0 to 1"]),
        ("run TINY -p a --tmep 1", &["--tmep", "--temp"]),
        ("run TINY -p a -nkvx --lora b", &["-nkvx", "--lora", "merge", "--help"]),
        ("run TINY -p a b", &["--prompt", "PROMPT"]),
        ("run TINY -p a -l 9999+1", &["token 9999"]),
        ("run TINY -p a --samplers temperature;top_k", &["must be in the order"]),
        ("run TINY -p a -no-cnv -sys b", &["--system-prompt"]),
        ("benhc", &["benhc", "bench"]),
        ("bench TINY -p 0 -n 0", &["nothing to measure"]),
        ("bench TINY -r 0", &["--repetitions"]),
        ("bench TINY -d 4000000000 -dev cpu", &["context"]),
        ("perplexity TINY -f .gitignore", &[".gitignore", "lower -c"]),
        ("perplexity TINY -f LICENSE-MIT -c 2", &["raise -c"]),
        ("tokenize TINY", &["-f FILE"]),
        ("ops test -p (", &["--params"]),
        ("ops test --vectors nowhere", &["nowhere"]),
    ] {
        let printed = kvern(&line.replace("TINY", TINY)).fails_with(words);
        assert_eq!(
            (&*printed.out, printed.log.lines().count()),
            ("", 1),
            "{line}: {}",
            printed.log
        );
    }
}

#[test]
fn a_truncated_model_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for (part, missing_bytes) in [(1, 0), (2, 1000)] {
        let name = format!("tiny-llama-0000{part}-of-00002.gguf");
        let bytes = fs::read(root().join("testdata/tiny-llama").join(&name)).unwrap();
        fs::write(folder.path().join(name), &bytes[..bytes.len() - missing_bytes]).unwrap();
    }
    kvern("run -p a -m").arg(folder.path()).fails_with(&["00002-of-00002", "truncated"]);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for line in [&format!("run {TINY} -dev cpu -p a -n 5 --ignore-eos"), "--help", "devices"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = kvern(line).stdout(writer).output().unwrap();
        assert!(
            output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("error"),
            "{output:?}"
        );
    }
}

#[test]
fn a_closed_log_does_not_stop_the_text() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = kvern(&format!("run {TINY} -dev cpu -p a -n 5 --ignore-eos"));
    let output = command.stderr(writer).output().unwrap();
    assert!(output.status.success() && !output.stdout.is_empty(), "{output:?}");
}
