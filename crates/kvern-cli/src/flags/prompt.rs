//! Where a prompt comes from: flags, files and standard input.

use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::Args;

use super::unescape;
use crate::output::note;

const STANDARD_INPUT: &str = "-";

#[derive(Args)]
#[command(next_help_heading = "Prompt")]
pub struct PromptFlags {
    /// The prompt
    #[arg(short, long, value_name = "TEXT")]
    prompt: Option<String>,
    /// A file that holds the prompt, or what comes before -p; - is standard input
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The system prompt
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// A file that holds the system prompt
    #[arg(long, value_name = "FILE", conflicts_with = "system_prompt")]
    system_prompt_file: Option<PathBuf>,
    /// Take \n, \t and the like in -p and -sys as they are written
    #[arg(long)]
    no_escape: bool,
    /// llama.cpp's name for the default.
    #[arg(short, long, hide = true, overrides_with = "no_escape")]
    escape: bool,
}

impl PromptFlags {
    pub fn prompt(&self) -> Result<Option<String>> {
        let file = self.file.as_deref().map(read_without_last_newline).transpose()?;
        Ok(join(file, self.prompt.as_deref().map(|text| self.typed(text))))
    }

    /// The same with the prompt as a plain argument, which is taken as it is. Without `-p` or `-f`,
    /// what is piped in comes first.
    pub fn prompt_or_input(&self, argument: Option<String>) -> Result<Option<String>> {
        let mut start = self.prompt()?;
        if start.is_none() && !io::stdin().is_terminal() {
            start = Some(read_without_last_newline(STANDARD_INPUT.as_ref())?)
                .filter(|text| !text.is_empty());
        }
        Ok(join(start, argument))
    }

    /// Says so if standard input has text that no flag has asked for.
    pub fn note_unread_input(&self) {
        if has_waiting_input() {
            note!(
                "note: standard input is not read with -p or -f FILE; -f - puts it before the prompt"
            );
        }
    }

    pub fn system_prompt(&self) -> Result<Option<String>> {
        let file = self.system_prompt_file.as_deref().map(read_without_last_newline).transpose()?;
        Ok(file.or(self.system_prompt.as_deref().map(|text| self.typed(text))))
    }

    fn typed(&self, text: &str) -> String {
        if self.no_escape { text.to_owned() } else { unescape(text) }
    }
}

/// With an empty line between.
fn join(first: Option<String>, second: Option<String>) -> Option<String> {
    first.into_iter().chain(second).reduce(|first, second| format!("{first}\n\n{second}"))
}

/// Editors end a file with a newline that its writer did not mean, and llama.cpp drops it too.
pub fn read_without_last_newline(path: &Path) -> Result<String> {
    let mut text = if path.as_os_str() == STANDARD_INPUT {
        let mut bytes = Vec::new();
        let text = io::stdin().read_to_end(&mut bytes).and_then(|_| kvern::decode_text(&bytes));
        text.map_err(|error| anyhow!("cannot read standard input: {error}"))?
    } else {
        kvern::read_text_file(path)?
    };
    let kept = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).len();
    text.truncate(kept);
    Ok(text)
}

/// Whether a pipe or a file has bytes to read now. Only Unix says.
fn has_waiting_input() -> bool {
    #[cfg(unix)]
    {
        let mut count: libc::c_int = 0;
        // SAFETY: FIONREAD writes one integer, or fails and writes nothing.
        unsafe { libc::ioctl(libc::STDIN_FILENO, libc::FIONREAD, &raw mut count) };
        count > 0 && !io::stdin().is_terminal()
    }
    #[cfg(not(unix))]
    false
}
