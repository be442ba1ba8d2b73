//! `kvern ops`. The backends' own tests run every case; these check the command.

use std::fs;

use crate::support::*;

#[test]
fn cases_are_selected_by_op_and_parameters() {
    let printed = kvern("ops test --device cpu -o cpy -p tbq3_0").succeeds().out;
    let (cases, total) = printed.trim_end().rsplit_once('\n').unwrap();
    let is_selected = |line: &str| line.starts_with("cpy(") && line.contains("tbq3_0");
    assert!(cases.lines().all(|line| is_selected(line) && line.ends_with(": ok")), "{printed}");
    assert_eq!(total, format!("CPU: {} passed, 0 failed, 0 not supported", cases.lines().count()));
}

#[test]
fn running_nothing_fails() {
    kvern("ops test --device cpu -p no-such-case").fails_with(&["nothing ran", "-p"]);
    kvern("ops perf --device cpu -p no-such-case").fails_with(&["nothing ran", "-p"]);
    let empty = tempfile::tempdir().unwrap();
    kvern("ops test --device cpu --vectors").arg(empty.path()).fails_with(&[]);
}

#[test]
fn known_answers_pass_and_a_changed_one_fails() {
    let test = || kvern("ops test --device cpu --vectors");
    assert!(test().arg("testdata/vectors").succeeds().out.contains(" 0 failed"));

    let mut bytes = fs::read(root().join("testdata/vectors/q8_0.safetensors")).unwrap();
    let tail = bytes.len() - 512;
    bytes[tail..].fill(0x3c);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("q8_0.safetensors"), bytes).unwrap();
    assert!(test().arg(folder.path()).fails_with(&["failed on CPU"]).out.contains("FAILED"));
}

#[test]
fn perf_prints_a_time_and_a_rate() {
    let table = kvern("ops perf --device cpu -o matmul -p ^type=Q8_0,tokens=1$").succeeds().out;
    let [_, _, row] = table.lines().collect::<Vec<_>>()[..] else { panic!("{table}") };
    assert_eq!(
        row.split('|').filter(|cell| cell.trim().parse::<f64>().is_ok()).count(),
        2,
        "{row}"
    );
}

#[test]
fn the_support_matrix_in_the_docs_is_current() {
    let page = fs::read_to_string(root().join("docs/ops.md")).unwrap().replace("\r\n", "\n");
    let advice = "run `cargo run -- ops support -o md > docs/ops.md`";
    assert!(kvern("ops support -o md").succeeds().out == page, "{advice}");
    let without_vulkan = kvern("ops support").env("VK_DRIVER_FILES", "none").succeeds();
    assert!(without_vulkan.out == page, "the matrix depends on this machine's adapters");

    let csv = kvern("ops support -o csv").succeeds().out;
    assert!(
        csv.starts_with("op,type,CPU,wgpu,CUDA\n") && csv.contains("\nattention,kv4,yes,yes,yes\n")
    );
    let of_device = kvern("ops support --device cpu -o csv").succeeds().out;
    assert!(of_device.starts_with("op,type,CPU\n"), "{of_device}");
}

#[test]
fn a_report_names_the_device_and_counts_the_cases_of_each_op() {
    let printed = kvern("report --device cpu --no-speed").succeeds().out;
    assert!(printed.starts_with(concat!("## kvern ", env!("CARGO_PKG_VERSION"))), "{printed}");
    assert!(printed.contains("\n### CPU ("), "{printed}");
    for op in ["matmul", "attention", "gated_linear_attn"] {
        let row = printed.lines().find(|line| line.starts_with(&format!("| {op} "))).unwrap();
        let counts: Vec<u32> = row.split('|').filter_map(|cell| cell.trim().parse().ok()).collect();
        assert!(matches!(counts[..], [passed, 0, 0] if passed > 0), "{row}");
    }
}
