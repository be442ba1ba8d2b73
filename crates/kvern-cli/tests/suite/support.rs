//! Running the built binary, and checking how it ends.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::Value;

pub const TINY: &str = "-m testdata/tiny-llama/hf";
pub const TINY_GGUF: &str = "-m testdata/tiny-llama/tiny-llama-00001-of-00002.gguf";

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The command with these words as arguments, cut off from the user's settings for Hugging Face and llama.cpp.
pub fn kvern(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvern"));
    command.current_dir(root()).args(words.split_whitespace()).stdin(Stdio::null());
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("HF_") || upper.starts_with("LLAMA_") || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command.env("HF_HUB_OFFLINE", "1");
    command
}

pub struct Printed {
    pub out: String,
    pub log: String,
}

impl Printed {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    pub fn assert_logged(&self, text: &str) {
        assert!(self.log.contains(text), "{text:?} is not in:\n{}", self.log);
    }
}

pub trait Ends {
    fn succeeds(&mut self) -> Printed;
    fn succeeds_given(&mut self, input: &str) -> Printed;
    /// Checks that the log's only error is its last line, and that this has each of `words`.
    fn fails_with(&mut self, words: &[&str]) -> Printed;
}

fn printed(output: Output) -> Printed {
    let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Printed { out, log }
}

impl Ends for Command {
    #[track_caller]
    fn succeeds(&mut self) -> Printed {
        self.succeeds_given("")
    }

    #[track_caller]
    fn succeeds_given(&mut self, input: &str) -> Printed {
        let piped = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let (status, printed) = (output.status, printed(output));
        assert!(status.success(), "{self:?}: {status}\n{}{}", printed.out, printed.log);
        printed
    }

    #[track_caller]
    fn fails_with(&mut self, words: &[&str]) -> Printed {
        let output = self.output().unwrap();
        let (code, printed) = (output.status.code(), printed(output));
        let log = &printed.log;
        assert!(matches!(code, Some(1 | 2)), "{self:?}: {code:?}\n{log}");
        let last = log.lines().last().unwrap_or_default();
        assert!(log.lines().filter(|line| line.starts_with("error: ")).eq([last]), "{log}");
        assert!(words.iter().all(|word| last.contains(word)), "{self:?}: not {words:?}:\n{log}");
        printed
    }
}

/// False on a machine with no adapter, unless `KVERN_REQUIRE_GPU` makes that a failure.
pub fn has_gpu() -> bool {
    let has_gpu = kvern("devices").succeeds().out.contains(" GPU ");
    if !has_gpu {
        assert!(std::env::var_os("KVERN_REQUIRE_GPU").is_none(), "there is no GPU adapter");
        // Written directly, because the test harness hides what `eprintln!` prints.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(std::io::stderr(), "skipped the GPU in {test}: there is no adapter");
    }
    has_gpu
}
