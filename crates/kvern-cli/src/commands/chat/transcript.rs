//! A conversation in a file: the `messages` of a request to OpenAI's chat API.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use kvern::{Message, read_text_file};
use kvern_chat::json;
use serde_json::{Value, json};

/// The file is replaced whole or not at all, and only if it holds a conversation or nothing.
pub fn save(path: &Path, messages: &[Message]) -> Result<()> {
    let is_free = path.metadata().map_or(true, |found| found.is_file() && found.len() == 0);
    ensure!(
        is_free || load(path).is_ok(),
        "{} holds something else than a conversation: choose another name",
        path.display()
    );
    let text = format!(
        "{:#}\n",
        json!({ "messages": Vec::from_iter(messages.iter().map(json::from_message)) })
    );
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let written =
        tempfile::NamedTempFile::new_in(folder.unwrap_or(".".as_ref())).and_then(|mut file| {
            file.write_all(text.as_bytes())?;
            file.as_file().sync_all()?;
            Ok(file.persist(path)?)
        });
    written.map(drop).map_err(|error| anyhow!("cannot write {}: {}", path.display(), error.kind()))
}

/// A bare list of messages will do too.
pub fn load(path: &Path) -> Result<Vec<Message>> {
    let fault = |cause: String| anyhow!("{} is not a conversation: {cause}", path.display());
    let value: Value =
        serde_json::from_str(&read_text_file(path)?).map_err(|it| fault(it.to_string()))?;
    json::to_messages(value.get("messages").unwrap_or(&value)).map_err(fault)
}
