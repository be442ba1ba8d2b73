//! Which of a repository's files make up the model that was asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde::Deserialize;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const SETTINGS: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// The files of one model. The weights come last, so a snapshot that has them has the rest.
#[derive(Debug)]
pub struct Selection {
    pub files: Vec<String>,
}

impl Selection {
    /// The further files that a downloaded index names.
    pub fn shards(&self, snapshot: &Path) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if !self.files.iter().any(|name| name == INDEX) {
            return Ok(BTreeSet::new());
        }
        let path = snapshot.join(INDEX);
        let index: Index = serde_json::from_str(&kvern::read_text_file(&path)?)
            .map_err(|error| anyhow!("{} is not a list of shards: {error}", path.display()))?;
        Ok(index.weight_map.into_values().collect())
    }

    /// What `-m` would take: the first GGUF file, or the folder.
    pub fn path(&self, snapshot: &Path) -> PathBuf {
        match self.files.first() {
            Some(first) if first.ends_with(".gguf") => snapshot.join(first),
            _ => snapshot.to_owned(),
        }
    }
}

/// What a repository is asked for. A block is an MTP block in a file of its own.
#[derive(Clone, Copy)]
pub enum Wanted {
    Model,
    /// A model that need not be one which kvern can run.
    Vocabulary,
    /// With any block that lies beside it.
    ModelAndBlock,
    Block,
    ModelOrBlock,
}

/// Chooses among a repository's files. The error continues a sentence about the repository.
pub fn files(names: &[&str], quant: Option<&str>, wanted: Wanted) -> Result<Selection, String> {
    let (blocks, others): (Vec<_>, Vec<_>) = names.iter().copied().partition(|name| is_block(name));
    match wanted {
        Wanted::Model | Wanted::Vocabulary => model(&others, quant),
        Wanted::Block if blocks.is_empty() => {
            Err("has no MTP block, in a file named mtp-*.gguf".into())
        }
        Wanted::Block => model(&blocks, quant),
        Wanted::ModelOrBlock => {
            model(&others, quant).or_else(|error| model(&blocks, quant).or(Err(error)))
        }
        Wanted::ModelAndBlock => {
            let mut selection = model(&others, quant)?;
            let first = Path::new(&selection.files[0]);
            let is_beside = |name: &&str| Path::new(name).parent() == first.parent();
            let beside = Vec::from_iter(blocks.into_iter().filter(is_beside));
            let block = model(&beside, quant).or_else(|_| model(&beside, None));
            if selection.files[0].ends_with(".gguf") {
                selection.files.extend(block.into_iter().flat_map(|block| block.files));
            }
            Ok(selection)
        }
    }
}

/// The same for the GGUF of this name, or of which this is a part.
pub fn named(names: &[&str], file: &str, wanted: Wanted) -> Result<Selection, String> {
    let gguf = Gguf::parse(file).filter(|_| !is_block(file));
    if gguf.is_none() || !names.contains(&file) {
        let models = names.iter().filter(|name| !is_block(name) && Gguf::parse(name).is_some());
        return Err(format!(
            "has no model {file}: choose one of {}",
            Vec::from_iter(models.copied()).join(", ")
        ));
    }
    let own = names.iter().copied().filter(|name| is_block(name) || Gguf::parse(name) == gguf);
    files(&Vec::from_iter(own), None, wanted)
}

/// Or the index of those.
pub fn is_weights(name: &str) -> bool {
    !SETTINGS.contains(&name)
}

fn is_block(name: &str) -> bool {
    file_name(name).starts_with("mtp-") && name.ends_with(".gguf")
}

/// Image encoders, drafters, adapters and calibration data lie beside the models, some under the same
/// quant names. A model that was made with such data may say so too, beside its quant.
fn is_side_file(stem: &str) -> bool {
    let name = file_name(stem);
    let is_quant = |word: &str| {
        word.trim_start_matches('i')
            .strip_prefix('q')
            .is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()))
    };
    let is_calibration = name.contains("imatrix") && !name.split(['-', '.', '_']).any(is_quant);
    let prefixes = ["imatrix", "eagle3-", "dflash-", "dspark-", "lora-", "ggml-vocab"];
    is_calibration || name.contains("mmproj") || prefixes.iter().any(|it| name.starts_with(it))
}

/// In lower case.
fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or(path).to_lowercase()
}

fn model(names: &[&str], quant: Option<&str>) -> Result<Selection, String> {
    let mut ggufs: Vec<_> = names.iter().filter_map(|name| Gguf::parse(name)).collect();
    ggufs.sort_by_key(|gguf| (gguf.stem.len(), gguf.stem));
    ggufs.dedup();
    let with_quant = |quant: &str| ggufs.iter().find(|gguf| gguf.has_quant(quant));
    let Some(quant) = quant else {
        let preferred = with_quant("Q4_K_M").or_else(|| with_quant("Q8_0")).map(Gguf::selection);
        let any = preferred.or_else(|| safetensors(names)).or(ggufs.first().map(Gguf::selection));
        return any.ok_or_else(|| {
            "holds no GGUF file, and no config.json with safetensors weights: look for a \
             conversion of it"
                .to_owned()
        });
    };
    with_quant(quant).map(Gguf::selection).ok_or_else(|| {
        let known: BTreeSet<_> = ggufs.iter().map(Gguf::quant).collect();
        match Vec::from_iter(known).join(", ") {
            known if known.is_empty() => format!("has no GGUF files: leave out :{quant}"),
            known => format!("has no {quant} file: choose one of {known}"),
        }
    })
}

fn safetensors(names: &[&str]) -> Option<Selection> {
    let weights = [WEIGHTS, INDEX].into_iter().find(|name| names.contains(name))?;
    let files = SETTINGS.into_iter().filter(|name| names.contains(name)).chain([weights]);
    names.contains(&SETTINGS[0]).then(|| Selection { files: files.map(str::to_owned).collect() })
}

/// A model in `STEM.gguf`, or in `STEM-00001-of-00003.gguf` and its siblings.
#[derive(Debug, PartialEq)]
struct Gguf<'a> {
    stem: &'a str,
    parts: Option<u32>,
}

impl<'a> Gguf<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let stem = name.strip_suffix(".gguf").filter(|stem| !is_side_file(stem))?;
        let number = |digits: &str| digits.parse::<u32>().ok().filter(|_| digits.len() == 5);
        let split = stem.rsplit_once("-of-").and_then(|(rest, parts)| {
            let (stem, part) = rest.rsplit_once('-')?;
            let parts = number(part).and(number(parts)).filter(|&parts| parts > 0)?;
            Some(Self { stem, parts: Some(parts) })
        });
        split.or(Some(Self { stem, parts: None }))
    }

    /// Whether the quant is a whole word of the name: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
    fn has_quant(&self, quant: &str) -> bool {
        let stem = self.stem.to_ascii_lowercase();
        stem.match_indices(&quant.to_ascii_lowercase()).any(|(start, found)| {
            !stem[..start].ends_with(|c: char| c.is_ascii_alphanumeric())
                && matches!(stem[start + found.len()..].chars().next(), None | Some('-' | '.'))
        })
    }

    fn quant(&self) -> &'a str {
        self.stem.rsplit(['-', '.', '/']).next().unwrap_or(self.stem)
    }

    fn selection(&self) -> Selection {
        let stem = self.stem;
        let files = match self.parts {
            None => vec![format!("{stem}.gguf")],
            Some(n) => (1..=n).map(|part| format!("{stem}-{part:05}-of-{n:05}.gguf")).collect(),
        };
        Selection { files }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GGUFS: &[&str] = &[
        "mmproj-F16.gguf",
        "m-BF16.gguf",
        "m-f16.gguf",
        "m-IQ4_K.gguf",
        "m-Q4_K_M.gguf",
        "Q6_K/m-Q6_K-00002-of-00002.gguf",
        "Q6_K/m-Q6_K-00001-of-00002.gguf",
    ];

    #[test]
    fn a_quant_is_a_whole_word_in_any_case() {
        assert_eq!(model(GGUFS, Some("F16")).unwrap().files, ["m-f16.gguf"]);
        assert_eq!(
            model(GGUFS, Some("Q4_K")).unwrap_err(),
            "has no Q4_K file: choose one of BF16, IQ4_K, Q4_K_M, Q6_K, f16"
        );
    }

    #[test]
    fn an_mtp_block_comes_with_its_model_and_is_never_taken_for_one() {
        let names =
            ["mtp-m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf", "model-long-name-Q4_K_M.gguf", "m-Q2_K.gguf"];
        let chosen = |quant, wanted| files(&names, quant, wanted).map(|found| found.files).ok();
        assert_eq!(chosen(None, Wanted::Model).unwrap(), [names[2]]);
        assert_eq!(chosen(Some("Q8_0"), Wanted::Model), None);
        assert_eq!(chosen(Some("Q2_K"), Wanted::ModelAndBlock).unwrap(), [names[3], names[0]]);
        assert_eq!(chosen(None, Wanted::Block).unwrap(), [names[0]]);
        assert_eq!(chosen(Some("Q8_0"), Wanted::ModelOrBlock).unwrap(), [names[1]]);
    }

    #[test]
    fn no_side_file_is_taken_for_the_model() {
        let sides = [
            "m.imatrix.gguf",
            "imatrix_m.gguf",
            "eagle3-Q8_0.gguf",
            "m.mmproj-Q8_0.gguf",
            "dflash-Q4_K_M.gguf",
        ];
        let names = [&sides[..], &["a-long-name-IQ2_M-imatrix.gguf"]].concat();
        assert_eq!(model(&names, None).unwrap().files, [names[5]]);
        assert!(named(&names, sides[2], Wanted::Model).unwrap_err().ends_with(names[5]));
    }

    #[test]
    fn a_split_model_gives_its_parts_in_order() {
        assert_eq!(model(GGUFS, Some("q6_k")).unwrap().files, [GGUFS[6], GGUFS[5]]);
    }

    #[test]
    fn the_default_is_a_common_quant_then_safetensors_then_any_gguf() {
        assert_eq!(model(GGUFS, None).unwrap().files, ["m-Q4_K_M.gguf"]);
        let mixed = ["m.gguf", WEIGHTS, "config.json", "pytorch_model.bin"];
        assert_eq!(model(&mixed, None).unwrap().files, ["config.json", WEIGHTS]);
        assert_eq!(model(&mixed[..2], None).unwrap().files, ["m.gguf"]);
        assert!(model(&mixed[2..], None).unwrap_err().contains("holds no GGUF file"));
    }
}
