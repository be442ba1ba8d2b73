//! Where a chat's turns come from: a line editor on a terminal, or else the lines of standard input.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::output::note;

pub struct Input(Option<DefaultEditor>);

impl Input {
    pub fn open() -> Result<Self> {
        // The editor draws on the terminal even if the answers go to a file.
        let config =
            Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let editor = io::stdin().is_terminal().then(|| DefaultEditor::with_config(config));
        Ok(Self(editor.transpose()?))
    }

    pub fn is_interactive(&self) -> bool {
        self.0.is_some()
    }

    /// A line, with those that follow a last backslash. `None` at the end of the input.
    pub fn turn(&mut self, marker: &str) -> Result<Option<String>> {
        let mut turn = String::new();
        loop {
            let line = match self.line(if turn.is_empty() { marker } else { "  " }) {
                Ok(line) => line,
                Err(ReadlineError::Eof) => return Ok(Some(turn).filter(|turn| !turn.is_empty())),
                Err(ReadlineError::Interrupted) => {
                    note!("/exit or Ctrl-D leaves.");
                    turn.clear();
                    continue;
                }
                Err(error) => return Err(anyhow!("cannot read standard input: {error}")),
            };
            match line.strip_suffix('\\') {
                Some(start) => turn.extend([start, "\n"]),
                None => return Ok(Some(turn + &line)),
            }
        }
    }

    fn line(&mut self, marker: &str) -> Result<String, ReadlineError> {
        match &mut self.0 {
            Some(editor) => editor.readline(marker),
            None => Ok(io::stdin().lines().next().ok_or(ReadlineError::Eof)??),
        }
    }
}
