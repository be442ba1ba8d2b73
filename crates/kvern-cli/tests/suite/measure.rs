//! `bench`, `perplexity`, `plan` and `devices`.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn bench_measures_every_combination_of_a_model_with_no_vocabulary() {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(root().join("testdata/tiny-llama/hf")).unwrap().flatten() {
        if !entry.file_name().to_string_lossy().starts_with("tokenizer") {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
    }
    let mut command =
        kvern("bench -dev cpu -p 0,16 -n 4 -d 200,0 -ctk f16,kv4 -r 2 -fa 1 -o json -m");
    let records = command.arg(folder.path()).succeeds().json();

    let mut tests = Vec::new();
    for record in records.as_array().unwrap() {
        let [first, second] = [0, 1].map(|index| record["samples_ts"][index].as_f64().unwrap());
        let near =
            |field: &str, wanted: f64| (record[field].as_f64().unwrap() - wanted).abs() < 1e-3;
        assert!(near("avg_ts", (first + second) / 2.0), "{record}");
        assert!(near("stddev_ts", (first - second).abs() / 2f64.sqrt()), "{record}");
        assert_eq!(record["type_v"], "kv4");
        tests.push(json!(["type_k", "n_depth", "n_prompt", "n_gen"].map(|field| &record[field])));
    }
    let of_type = |ty| {
        [(200, 16, 0), (200, 0, 4), (0, 16, 0), (0, 0, 4)].map(|(d, p, n)| json!([ty, d, p, n]))
    };
    assert_eq!(tests, [of_type("f16"), of_type("kv4")].concat());
}

#[test]
fn bench_prints_a_table() {
    let table = kvern(&format!("bench {TINY} -dev cpu -p 8 -n 2 -d 3 -t 1,2 -r 1")).succeeds().out;
    let lines: Vec<_> = table.lines().collect();
    assert_eq!(lines.len(), 6, "{table}");
    assert!(lines[2].contains("pp8 @ d3") && lines[5].contains("tg2 @ d3"), "{table}");
}

#[test]
fn perplexity_compares_with_an_f16_cache_in_the_same_run() {
    let score = |flags| {
        let common = "-dev cpu -f LICENSE-APACHE -c 384 --chunks 2";
        kvern(&format!("perplexity {TINY} {common} {flags}")).succeeds()
    };
    let (exact, coded) = (score("-ctk f16 -ctv f16 -o json").json(), score("--kld -o json").json());
    assert_eq!((&exact["bits_per_value"], &exact["kld_mean"]), (&json!(16.0), &json!(null)));
    assert_eq!((&coded["ppl_f16"], &coded["scored_tokens"]), (&exact["ppl"], &json!(2 * 191)));
    assert_ne!(coded["ppl"], exact["ppl"]);

    let number = |field: &str| coded[field].as_f64().unwrap();
    assert!(0.0 < number("kld_mean") && number("kld_mean") < number("kld_p99"), "{coded}");
    assert!((0.5..=1.0).contains(&number("top1")), "{coded}");
    // A slot adds 132 keys, 132 values and 128 queries in f16 to 384 keys and values.
    let slot_bits = (132.0 + 132.0 + 128.0) * 16.0 / 768.0;
    assert!((number("bits_per_value") - number("page_bits_per_value") - slot_bits).abs() < 1e-9);
    assert!(score("--kld").out.contains(&format!("{:.6}", number("kld_mean"))));
}

#[test]
fn a_divergence_over_quantised_weights_comes_with_its_floor() {
    let floor = |model: &str| {
        let flags = "-f LICENSE-APACHE -c 300 --chunks 2 -dev cpu --kld -o json";
        let report = kvern(&format!("perplexity {model} {flags}")).succeeds().json();
        report["kld_floor"].as_f64().map(|floor| floor / report["kld_mean"].as_f64().unwrap())
    };
    assert_eq!(floor("-m testdata/families/qwen3/model.gguf"), None);
    let share = floor("-m testdata/families/gpt-oss/model.gguf").unwrap();
    assert!(share > 0.0 && share < 1.0, "{share}");
}

#[test]
fn retrieval_compares_with_f16_and_a_random_model_finds_nothing() {
    let check = |flags: &str| kvern(&format!("retrieval {TINY} -dev cpu {flags}"));
    let rows = check("--keys 5 --distractors 3 -o json").succeeds().json();
    for (row, ty) in rows.as_array().unwrap().iter().zip(["kv4", "f16"]) {
        assert_eq!(
            [&row["type_k"], &row["keys"], &row["found"]],
            [&json!(ty), &json!(5), &json!(0)]
        );
        assert!(row["mean_logprob"].as_f64().unwrap() < -10.0, "{row}");
    }
    assert_ne!(rows[0]["mean_logprob"], rows[1]["mean_logprob"]);
    check("-c 512").fails_with(&["the context has 512", "lower --keys"]);
    check("--keys 500").fails_with(&["at most 512"]);
}

#[test]
fn plan_counts_the_slots_of_a_server() {
    let bytes = |slots: u32| {
        let flags = format!("-dev cpu -c 8192 -ctk kv4 -ctv kv4 -np {slots} -o json");
        kvern(&format!("plan {TINY} {flags}")).succeeds().json()["cache_bytes"].as_u64().unwrap()
    };
    // In each of 2 layers, a slot has 132 keys, 132 values and 128 queries of 128 f16 values.
    assert_eq!(bytes(11) - bytes(1), 10 * 2 * (132 + 132 + 128) * 128 * 2);
}

#[test]
fn some_layers_can_have_other_cache_types_but_never_in_a_baseline() {
    let flags = "-dev cpu -ctk f16 -ctv f16 --cache-type-layers 0-1=kv2,1=f32/bf16";
    for command in ["run -p stone -n 1", "bench -p 0 -n 1 -r 1"] {
        let log = kvern(&format!("{command} {TINY} {flags}")).succeeds().log;
        assert!(log.contains("kv2 keys, kv2 values in these layers: 0\n"), "{log}");
        assert!(log.contains("f32 keys, bf16 values in these layers: 1\n"), "{log}");
    }

    let text = "-f README.md -c 512 --chunks 1 --kld -o json";
    let report = kvern(&format!("perplexity {TINY} {flags} {text}")).succeeds().json();
    assert!(report["kld_mean"].as_f64().unwrap() > 1e-4, "{report}");
    kvern(&format!("plan {TINY} --cache-type-layers 2=f16")).fails_with(&["layer 2", "0 to 1"]);
}

#[test]
fn plan_gives_one_object_for_two_types_and_else_a_row_for_each() {
    let plan = |flags| kvern(&format!("plan {TINY} -dev cpu -c 8192 {flags}")).succeeds();
    // 2 layers, each with 128 keys and 128 values for a token.
    let values = 8192 * 2 * 128;
    assert_eq!(
        plan("-ctk f16 -ctv q8_0 -o json").json()["cache_bytes"],
        values * 2 + values / 32 * 34
    );

    let (types, rows) = (kvern::CacheType::ALL, plan("-ctk f16 -o json").json());
    let pairs = rows.as_array().unwrap().iter().map(|row| json!([row["type_k"], row["type_v"]]));
    assert!(pairs.eq(types.iter().map(|ty| json!(["f16", ty.name()]))), "{rows}");
    assert_eq!(plan("").out.lines().count(), 2 + types.len());
}

#[test]
fn every_listed_device_can_be_named() {
    let table = kvern("devices").succeeds().out;
    let names: Vec<_> = table.lines().skip(2).filter_map(|line| line.split(' ').nth(1)).collect();
    assert!(names.contains(&"CPU") && names.contains(&"CPU-portable"), "{table}");
    for name in names {
        let printed =
            kvern(&format!("plan {TINY} --device {name} -ctk f16 -ctv f16 -o json")).succeeds();
        assert_eq!(printed.json()["device"], name);
    }
}
