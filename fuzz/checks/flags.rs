//! Any command line parses, gives help, or is refused in one line. No command is run.
//!
//! An input is the arguments, with a zero byte between each two.

use std::ffi::OsString;

use kvern_cli::Parsed;

/// Whether the line was accepted.
pub fn check(input: &[u8]) -> bool {
    let arguments = input.split(|&byte| byte == 0).map(argument);
    match kvern_cli::parse(["kvern".into()].into_iter().chain(arguments)) {
        Ok(Parsed::Command(_)) => true,
        Ok(Parsed::Help(text)) => {
            assert!(text.contains("kvern"), "{text}");
            true
        }
        Err(error) => {
            let line = kvern_cli::error_line(&error);
            assert!(line.contains("--help") && !line.contains(char::is_control), "{line}");
            false
        }
    }
}

fn argument(bytes: &[u8]) -> OsString {
    #[cfg(unix)]
    return std::os::unix::ffi::OsStringExt::from_vec(bytes.to_vec());
    #[cfg(not(unix))]
    return String::from_utf8_lossy(bytes).into_owned().into();
}

/// Some whole lines, and each flag in each command's help.
pub fn seeds() -> Vec<Vec<u8>> {
    let lines = [
        "run -hf mill/quern:Q4_K_M -p a\\n -sys b -ctk kv4 -ctv=f16 -n -1 --temp 0.5 --top_k 4 -fa",
        "chat -m a.gguf -ngl all -dev gpu --cpu-ops set_rows,cpy --kv-buffer host -c 8 -t2",
        "bench -m a.gguf -p 8,16 -n 4 -d 0,128 -ctk kv2,tbq3_0 -r 2 -o json",
        "ops test -o cpy -p a.*b",
        "--version",
    ];
    let mut seeds = Vec::from_iter(lines.map(str::to_owned));
    let commands = ["run", "chat", "serve", "bench", "perplexity", "tokenize", "plan", "ops perf"];
    for command in commands {
        let line = format!("kvern {command} --help");
        let Ok(Parsed::Help(help)) = kvern_cli::parse(line.split(' ').map(OsString::from)) else {
            continue;
        };
        let flags = help.split([' ', ',', '\n']).filter(|word| word.starts_with("--"));
        seeds.extend(flags.map(|flag| format!("{command} {flag} 1")));
    }
    seeds.iter().map(|line| line.replace(' ', "\0").into()).collect()
}
