//! The shells' completion scripts.

use crate::support::*;

#[test]
fn each_shell_gets_the_commands_and_flags() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = kvern(&format!("completions {shell}")).succeeds().out;
        assert!(script.contains("serve") && script.contains("cache-type-k"), "{shell}");
    }
    kvern("completions csh").fails_with(&["csh", "bash"]);
}

#[cfg(unix)]
#[test]
fn bash_completes_a_flag() {
    let script = kvern("completions bash").succeeds().out
        + "COMP_WORDS=(kvern serve --slot-s); COMP_CWORD=2; _kvern kvern --slot-s serve; echo $COMPREPLY";
    let completed = std::process::Command::new("bash").succeeds_given(&script);
    assert_eq!(completed.out, "--slot-save-path\n");
}
