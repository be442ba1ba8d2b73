//! llama.cpp's `-ot`, as far as people use it: to say which layers' experts stay in RAM.

use std::str::FromStr;

use regex::Regex;

use crate::output::note;

/// Other tensors that people move, to tell them that those stay.
const OTHER_TENSORS: [&str; 8] = [
    "attn_q",
    "attn_qkv",
    "attn_output",
    "ffn_gate",
    "ffn_up",
    "ffn_down",
    "ffn_up_shexp",
    "ssm_out",
];
const MOST_LAYERS: usize = 256;

/// One flag's rules, in order.
#[derive(Clone)]
pub struct Overrides(Vec<Rule>);

#[derive(Clone)]
struct Rule {
    text: String,
    pattern: Regex,
    is_cpu: bool,
}

impl FromStr for Overrides {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        let mut rest = text;
        // A comma ends a rule only after its `=`, since a pattern may have one.
        while !rest.is_empty() {
            let (pattern, after) =
                rest.split_once('=').ok_or("expected PATTERN=DEVICE, as in exps=CPU")?;
            let (device, later) = after.split_once(',').unwrap_or((after, ""));
            let device = device.to_ascii_uppercase();
            let is_cpu = device.starts_with("CPU") || device.ends_with("_HOST");
            if !is_cpu
                && !["CUDA", "VULKAN", "METAL", "MTL", "DX12"]
                    .iter()
                    .any(|it| device.starts_with(it))
            {
                return Err(format!("{device:?} is neither CPU nor a GPU such as CUDA0"));
            }
            let compiled = Regex::new(pattern)
                .map_err(|_| format!("{pattern:?} is not a regular expression"))?;
            rules.push(Rule { text: pattern.to_owned(), pattern: compiled, is_cpu });
            rest = later;
        }
        Ok(Self(rules))
    }
}

impl Rule {
    fn matches(&self, layer: usize, tensor: &str) -> bool {
        self.pattern.is_match(&format!("blk.{layer}.{tensor}.weight"))
    }
}

impl Overrides {
    /// Says so of each rule that asks for more than kvern does.
    pub fn note_what_stays(&self) {
        for rule in &self.0 {
            let matches = |tensor| (0..MOST_LAYERS).any(|layer| rule.matches(layer, tensor));
            let experts = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"].map(matches);
            let text = &rule.text;
            if !rule.is_cpu {
                note!(
                    "note: -ot {text:?} keeps experts on their own layer's GPU, which -ts chooses"
                );
            } else if !experts.contains(&true) || OTHER_TENSORS.into_iter().any(matches) {
                note!("note: -ot {text:?} moves only routed experts; -ngl moves whole layers");
            } else if experts.contains(&false) {
                note!("note: -ot {text:?} moves all three matrices of a layer's experts");
            }
        }
    }
}

/// Whether the rules put any of a layer's experts in RAM, where a tensor follows the first that matches
/// it. `None` if they say nothing of them.
pub fn has_experts_in_ram(flags: &[Overrides], layer: usize) -> Option<bool> {
    let tensors = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];
    let rules = || flags.iter().flat_map(|flag| &flag.0);
    let verdicts =
        tensors.map(|tensor| rules().find(|it| it.matches(layer, tensor)).map(|it| it.is_cpu));
    verdicts.into_iter().flatten().max()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_ram(text: &str) -> Vec<usize> {
        let flags = [text.parse().unwrap()];
        (0..24).filter(|&layer| has_experts_in_ram(&flags, layer) == Some(true)).collect()
    }

    #[test]
    fn patterns_are_read_as_people_write_them() {
        for all in [
            "exps=CPU",
            ".ffn_.*_exps.=CPU",
            ".ffn_(up|down)_exps.=CPU",
            r"\d{1,2}\.ffn_.*=CUDA_Host",
        ] {
            assert_eq!(in_ram(all).len(), 24, "{all}");
        }
        assert_eq!(in_ram(r"\.(6|7|2[0-9])\.ffn_(gate|up|down)_exps.=CPU"), [6, 7, 20, 21, 22, 23]);
        assert_eq!(in_ram(r"blk\.([0-9]|1[0-9])\.ffn_.*=CUDA0,exps=CPU"), [20, 21, 22, 23]);
        assert_eq!(in_ram("per_layer_token_embd=CPU"), [0; 0]);
        for wrong in ["exps", "(exps=CPU", "exps=disk"] {
            assert!(wrong.parse::<Overrides>().is_err(), "{wrong}");
        }
    }
}
