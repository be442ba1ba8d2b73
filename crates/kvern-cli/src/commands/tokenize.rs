//! `kvern tokenize`: the tokens of a text. The model needs nothing but its vocabulary.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use kvern::EncodeOptions;

use crate::flags::{ModelFlags, unescape};
use crate::hub::Wanted;
use crate::output::{print, print_line};

#[derive(clap::Args)]
pub struct Args {
    /// The text
    #[arg(short, long, value_name = "TEXT", group = "text")]
    prompt: Option<String>,
    /// A file that holds the text, which is taken whole
    #[arg(short, long, value_name = "FILE", group = "text")]
    file: Option<PathBuf>,
    /// Read the text from standard input
    #[arg(long, group = "text")]
    stdin: bool,
    /// Print only the ids, as a JSON list
    #[arg(long)]
    ids: bool,
    /// Leave out the BOS token that the model would get
    #[arg(long)]
    no_bos: bool,
    /// Take the names of control tokens as ordinary text
    #[arg(long)]
    no_parse_special: bool,
    /// Take \n, \t and the like in -p as they are written
    #[arg(long)]
    no_escape: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn execute(args: &Args) -> Result<()> {
    let text = match (&args.prompt, &args.file) {
        (Some(text), _) if args.no_escape => text.clone(),
        (Some(text), _) => unescape(text),
        (None, Some(path)) => kvern::read_text_file(path)?,
        (None, None) if args.stdin => std::io::read_to_string(std::io::stdin())
            .map_err(|error| anyhow!("cannot read standard input: {error}"))?,
        (None, None) => bail!("no text was given: pass -p TEXT, -f FILE or --stdin"),
    };
    let tokenizer = args.model.open_with(Wanted::Vocabulary)?.tokenizer()?;
    let options =
        EncodeOptions::default().add_special(!args.no_bos).parse_special(!args.no_parse_special);
    let ids = tokenizer.encode(&text, options);
    if args.ids {
        return print_line(&format!("{ids:?}"));
    }
    let line = |&id: &u32| {
        let bytes = tokenizer.token_bytes(id);
        match str::from_utf8(bytes) {
            Ok(text) => format!("{id:6} -> {text:?}\n"),
            Err(_) => format!("{id:6} -> \"{}\"\n", bytes.escape_ascii()),
        }
    };
    print(&ids.iter().map(line).collect::<String>())
}
