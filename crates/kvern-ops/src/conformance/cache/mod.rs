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

/// One sequence at a time, with so many queries that they share the work on its pages.
const LONG_PROMPT_STEPS: &[[usize; 2]] = &[[256, 0], [150, 1]];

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
    /// Each step's keys have a vector of their own added, so that the pages' means differ.
    Drifting,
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
    has_learned_logits: bool,
    /// For sparse attention, how many blocks a token chooses.
    budget: Option<usize>,
}

const BASE: Scenario = Scenario {
    types: [CacheType::F16; 2],
    heads: 9,
    kv_heads: 3,
    head_size: 64,
    steps: STEPS,
    run: Run::Both,
    data: Data::Normal,
    window: None,
    has_head_norms: false,
    has_learned_logits: false,
    budget: None,
};
const SHORT: Scenario = Scenario { steps: SHORT_STEPS, ..BASE };

pub fn cases() -> Vec<Case> {
    use CacheType::{F16, F32, Kv3, Kv4, Kv6, Q4_0, Q8_0, Tbq3_0, Tbq4K};
    let mut cases = Vec::new();
    let mut add = |is_essential, scenario: Scenario| {
        cases.push(scenario.case().essential_if(is_essential));
    };
    for (index, &ty) in CacheType::ALL.iter().enumerate() {
        let types = [ty; 2];
        let (base, short) = (Scenario { types, ..BASE }, Scenario { types, ..SHORT });
        let stands_for_family = matches!(ty, F16 | Kv4 | Tbq4K);
        add(true, Scenario { run: Run::Append, ..base });
        add(true, Scenario { run: Run::Attend, ..base });
        for (heads, kv_heads, head_size, essential_type) in [
            (6, 3, 80, Some(Q8_0)),
            (2, 2, 96, None),
            (8, 2, 128, Some(Kv4)),
            (4, 2, 256, None),
            (2, 1, 512, Some(F16)),
        ] {
            add(essential_type == Some(ty), Scenario { heads, kv_heads, head_size, ..short });
        }
        add(stands_for_family, Scenario { data: Data::Peaked, ..short });
        add(true, Scenario { data: Data::Extreme, ..short });
        // Each type meets one of another family on either side.
        let other = CacheType::ALL[(index + 5) % CacheType::ALL.len()];
        add(matches!(ty, F32 | Kv4), Scenario { types: [ty, other], ..short });
        add(stands_for_family, Scenario { window: Some(100), ..base });
        let sparse = Scenario { heads: 6, kv_heads: 2, budget: Some(9), ..short };
        add(matches!(ty, F16 | Kv6 | Kv4 | Kv3 | Q8_0 | Tbq4K), sparse);
        add(
            ty == Kv4,
            Scenario { types: [ty, other], heads: 10, kv_heads: 1, head_size: 80, ..sparse },
        );
        add(
            false,
            Scenario { heads: 16, head_size: 256, run: Run::Attend, steps: STEPS, ..sparse },
        );
        if stands_for_family {
            // Enough blocks for a token's list to be split.
            let deep = Scenario { heads: 2, kv_heads: 1, steps: DEEP_STEPS, ..sparse };
            add(false, Scenario { budget: Some(300), has_learned_logits: true, ..deep });
            add(
                ty == Kv4,
                Scenario {
                    budget: Some(70),
                    head_size: 256,
                    steps: &[[384, 0], [2, 0], [1, 1]],
                    ..deep
                },
            );
            add(false, Scenario { head_size: 512, data: Data::Peaked, ..sparse });
            add(ty == Kv4, Scenario { data: Data::Extreme, ..sparse });
            // Wide heads: a split prefill of several pages, and widths that warps do not divide.
            let wide = Scenario { heads: 3, kv_heads: 1, head_size: 512, ..short };
            let steps = &[[384, 0], [384, 0], [384, 0], [140, 0], [7, 0]];
            add(false, Scenario { heads: 1, steps, has_learned_logits: true, ..wide });
            add(false, Scenario { data: Data::Extreme, ..wide });
            add(false, Scenario { types: [ty, other], data: Data::Peaked, ..wide });
            let windowed = Scenario { window: Some(130), steps: STEPS, ..wide };
            add(ty == Kv4, Scenario { heads: 2, kv_heads: 2, head_size: 288, ..windowed });
            // Windows that hide some of the sinks, lie inside a page, and span several.
            for window in [1, 128, 130, 258] {
                add(ty == Kv4, Scenario { window: Some(window), ..base });
            }
            let gemma =
                Scenario { heads: 4, kv_heads: 2, head_size: 256, has_head_norms: true, ..short };
            let deep = Scenario { heads: 2, kv_heads: 1, steps: DEEP_STEPS, ..gemma };
            add(ty == Kv4, Scenario { window: Some(1100), ..deep });
            add(false, Scenario { run: Run::Append, ..gemma });
            add(ty == Tbq4K, Scenario { run: Run::Append, head_size: 96, ..gemma });
            // A learned logit counts once, also where the positions are split.
            let learned = Scenario { has_learned_logits: true, ..base };
            add(ty == F16, Scenario { heads: 16, kv_heads: 2, window: Some(128), ..learned });
            add(ty == Kv4, Scenario { heads: 2, kv_heads: 1, steps: DEEP_STEPS, ..learned });
        }
        if ty.is_sealed() {
            // The narrowest and the widest heads whose sealing can outgrow a GPU's shared memory.
            for head_size in [288, 512] {
                add(false, Scenario { heads: 4, kv_heads: 2, head_size, run: Run::Append, ..base });
            }
            add(ty == Kv4, Scenario { data: Data::Offset, ..short });
        }
        if matches!(ty, F16 | Kv4 | Tbq3_0) {
            add(false, Scenario { heads: 2, kv_heads: 1, steps: DEEP_STEPS, ..base });
            add(ty == Kv4, Scenario { heads: 7, kv_heads: 1, head_size: 100, ..short });
            add(ty == Tbq3_0, Scenario { heads: 40, kv_heads: 2, head_size: 16, ..short });
        }
    }
    // So many heads and tokens that decoding fills the largest GPU without splitting.
    let steps = &[[384, 0], [256, 130], [4, 4], [3, 4]];
    add(
        false,
        Scenario { types: [Kv4; 2], heads: 40, kv_heads: 20, head_size: 128, steps, ..BASE },
    );
    // Drafts with an odd and an even number of sets of 8 queries, which fill a small GPU and the largest.
    let drafts = Scenario { types: [Kv4; 2], heads: 24, kv_heads: 12, head_size: 32, ..BASE };
    add(true, Scenario { steps: &[[131, 0], [12, 0], [15, 1]], ..drafts });
    for types in [[Kv4; 2], [F16; 2], [Tbq4K; 2]] {
        let steps = &[[384, 0], [384, 0], [12, 0], [15, 1]];
        add(false, Scenario { types, heads: 72, kv_heads: 36, steps, ..drafts });
    }
    let prompt = Scenario {
        types: [Kv4; 2],
        heads: 4,
        kv_heads: 1,
        head_size: 128,
        steps: LONG_PROMPT_STEPS,
        ..BASE
    };
    add(true, Scenario { data: Data::Offset, has_learned_logits: true, ..prompt });
    // A score's rounding cancels among keys with one offset, but not against a learned logit.
    add(false, Scenario { types: [Kv6; 2], data: Data::Offset, has_learned_logits: true, ..SHORT });
    add(true, Scenario { types: [Q8_0, Kv4], head_size: 256, ..prompt });
    add(false, Scenario { data: Data::Extreme, ..prompt });
    add(false, Scenario { types: [Kv6, CacheType::BF16], ..prompt });
    add(false, Scenario { types: [F16, Tbq3_0], ..prompt });
    // On a small card, its pages take several rounds.
    let steps = &[[384, 0], [384, 0], [256, 0]];
    add(false, Scenario { heads: 4, kv_heads: 2, head_size: 256, steps, ..prompt });
    // Keys that are multiplied as bytes, over more pages than have their means scored at once.
    let steps = &[[384, 0], [384, 0], [384, 0], [384, 0], [150, 0]];
    for (ty, head_size) in [(Kv4, 128), (Kv3, 256), (Kv4, 512)] {
        add(false, Scenario { types: [ty; 2], head_size, steps, data: Data::Drifting, ..prompt });
    }
    add(false, Scenario { types: [CacheType::Kv2, F16], ..prompt });
    // The widest heads, whose columns two groups of warps share.
    let wide = Scenario { head_size: 512, has_learned_logits: true, ..prompt };
    for types in [[Kv4; 2], [F16; 2], [Kv6, Q8_0], [Tbq4K; 2]] {
        add(false, Scenario { types, ..wide });
    }
    add(false, Scenario { data: Data::Extreme, ..wide });
    for types in [[Kv6, Kv4], [Kv4, Kv3], [Kv4, F16], [Q8_0, Q4_0]] {
        add(false, Scenario { types, ..SHORT });
    }
    cases
}

impl Scenario {
    fn case(self) -> Case {
        let Self { types: [key, value], heads, kv_heads, head_size, steps, run, data, .. } = self;
        let depth: usize = steps.iter().map(|step| step[0]).sum();
        let mut name = format!(
            "k={key},v={value},heads={heads},kv_heads={kv_heads},head_size={head_size},depth={depth},run={run:?},data={data:?}"
        );
        name.extend(self.window.map(|window| format!(",window={window}")));
        name.extend(self.has_head_norms.then_some(",head_norms=true"));
        name.extend(self.has_learned_logits.then_some(",learned_logits=true"));
        name.extend(self.budget.map(|budget| format!(",budget={budget}")));
        let op = if run == Run::Append { OpKind::SetRows } else { OpKind::Attention };
        Case::new(op, name, move |backend| self.check(backend))
    }
}
