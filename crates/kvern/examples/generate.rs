//! From a model's path to streamed text.
//!
//!     cargo run --release --example generate -- MODEL "What are the three primary colors?"

use std::io::Write;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [model, question] = &arguments[..] else {
        return Err("usage: generate MODEL QUESTION".into());
    };
    let mut chat = kvern::Chat::open(model)?;
    chat.max_tokens = Some(256);
    let (mut answer, mut stdout) = (chat.send(question)?, std::io::stdout());
    while let Some(text) = answer.next_text()? {
        write!(stdout, "{text}")?;
        stdout.flush()?;
    }
    writeln!(stdout, "\n({} tokens)", answer.summary().generated_tokens)?;
    Ok(())
}
