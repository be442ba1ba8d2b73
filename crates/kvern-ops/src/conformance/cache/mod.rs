//! Cases for the paged cache: two sequences that grow over several ragged steps.

mod inputs;
mod pages;
mod trial;

use kvern_formats::CacheType;

use super::Case;
use crate::OpKind;

/// The tokens that each sequence gets in each step. Between them they make whole pages, fill a
/// page in parts, split the sinks over steps, and decode on a page's first and last rows.
const STEPS: &[[usize; 2]] = &[[259, 2], [1, 1], [5, 124], [0, 1], [1, 1]];
/// Enough to seal a page each way, for the sweeps over shapes.
const SHORT_STEPS: &[[usize; 2]] = &[[131, 3], [0, 125], [1, 1]];
/// Enough pages for decoding to be split and merged.
const DEEP_STEPS: &[[usize; 2]] =
    &[[384, 0], [384, 0], [384, 0], [384, 0], [140, 0], [1, 1], [2, 0]];

#[derive(Clone, Copy, PartialEq, Debug)]
enum Run {
    /// The backend stores, and its pages are compared with the reference's.
    Append,
    /// The backend attends over pages that the reference wrote.
    Attend,
    /// The backend stores and attends in one go, and the reference attends over those pages.
    Both,
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Data {
    Normal,
    /// Every key has the same vector of length 600 added, as a key bias does.
    Offset,
    /// One key draws most of the weight, and the rest falls evenly on values that are alike.
    Peaked,
    /// Some rows are zero, huge or not finite. The output must only be finite, apart from that of
    /// a prefill's first token, whose query is not.
    Extreme,
}

#[derive(Clone, Copy)]
struct Scenario {
    types: [CacheType; 2],
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    steps: &'static [[usize; 2]],
    run: Run,
    data: Data,
    window: Option<usize>,
    has_head_norms: bool,
}

pub fn cases() -> Vec<Case> {
    let mut scenarios = Vec::new();
    let base = Scenario {
        types: [CacheType::F16; 2],
        heads: 9,
        kv_heads: 3,
        head_size: 64,
        steps: STEPS,
        run: Run::Both,
        data: Data::Normal,
        window: None,
        has_head_norms: false,
    };
    let short = Scenario { steps: SHORT_STEPS, ..base };
    for (index, &ty) in CacheType::ALL.iter().enumerate() {
        let types = [ty; 2];
        scenarios.extend([Run::Append, Run::Attend].map(|run| Scenario { types, run, ..base }));
        for (heads, kv_heads, head_size) in
            [(6, 3, 80), (2, 2, 96), (8, 2, 128), (4, 2, 256), (2, 1, 512)]
        {
            scenarios.push(Scenario { types, heads, kv_heads, head_size, ..short });
        }
        scenarios.extend([Data::Peaked, Data::Extreme].map(|data| Scenario {
            types,
            data,
            ..short
        }));
        // Each type meets one of another family on either side.
        let other = CacheType::ALL[(index + 5) % CacheType::ALL.len()];
        scenarios.push(Scenario { types: [ty, other], ..short });
        scenarios.push(Scenario { types, window: Some(100), ..base });
        if matches!(ty, CacheType::F16 | CacheType::Kv4 | CacheType::Tbq4K) {
            // Windows that hide some of the sinks, lie inside a page, and span several.
            for window in [1, 128, 130, 258] {
                scenarios.push(Scenario { types, window: Some(window), ..base });
            }
            let gemma = Scenario {
                types,
                heads: 4,
                kv_heads: 2,
                head_size: 256,
                has_head_norms: true,
                ..short
            };
            scenarios.push(Scenario {
                window: Some(1100),
                steps: DEEP_STEPS,
                heads: 2,
                kv_heads: 1,
                ..gemma
            });
            scenarios.push(Scenario { run: Run::Append, ..gemma });
            scenarios.push(Scenario { run: Run::Append, head_size: 96, ..gemma });
        }
        if ty.is_sealed() {
            scenarios.push(Scenario { types, data: Data::Offset, ..short });
        }
        if matches!(ty, CacheType::F16 | CacheType::Kv4 | CacheType::Tbq3_0) {
            scenarios.push(Scenario { types, heads: 2, kv_heads: 1, steps: DEEP_STEPS, ..base });
            scenarios.push(Scenario { types, heads: 7, kv_heads: 1, head_size: 100, ..short });
            scenarios.push(Scenario { types, heads: 40, kv_heads: 2, head_size: 16, ..short });
        }
    }
    let pairs = [
        [CacheType::Kv4, CacheType::Kv3],
        [CacheType::Kv4, CacheType::F16],
        [CacheType::Q8_0, CacheType::Q4_0],
    ];
    scenarios.extend(pairs.map(|types| Scenario { types, ..short }));

    let case = |scenario: Scenario| {
        let Scenario { types: [key, value], heads, kv_heads, head_size, steps, run, data, .. } =
            scenario;
        let depth: usize = steps.iter().map(|step| step[0]).sum();
        let mut name = format!(
            "k={key},v={value},heads={heads},kv_heads={kv_heads},head_size={head_size},depth={depth},run={run:?},data={data:?}"
        );
        name.extend(scenario.window.map(|window| format!(",window={window}")));
        name.extend(scenario.has_head_norms.then_some(",head_norms=true"));
        let op = if run == Run::Append { OpKind::SetRows } else { OpKind::Attention };
        Case::new(op, name, move |backend| scenario.check(backend))
    };
    scenarios.into_iter().map(case).collect()
}
