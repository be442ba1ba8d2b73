//! Qwen4's table of n-grams, which both formats call its PLE, and the block that reads it.

use std::sync::Arc;

use kvern_formats::{Matrix, NgramTable};

use crate::NgramBlock;
use crate::error::{Error, Result};
use crate::families::loader::Loader;
use crate::gguf::Section;
use crate::hf::Json;
use crate::settings::Settings;

const GGUF_TABLE: &str = "per_layer_token_embd.weight";

pub(super) struct NgramShape {
    /// Counted from 0.
    layers: Vec<usize>,
    /// The tokens in the longest n-gram.
    longest: usize,
    heads: usize,
    /// The values in a row of the table.
    row_len: usize,
    taps: usize,
    end_of_text: u32,
    /// The multipliers, and each head's first row and number of rows. Safetensors have them as tensors.
    constants: Option<[Vec<u64>; 3]>,
}

impl NgramShape {
    pub fn from_gguf(keys: &Section, layer_count: usize) -> Result<Option<Self>> {
        const LAYERS: &str = "ple.layers";
        const END: &str = "ple.eos_token_id";
        let layers = layers(keys, LAYERS, keys.indices(LAYERS)?, 0, layer_count)?;
        match layers.len() {
            0 => return Ok(None),
            1 => {}
            count => return Err(keys.unsupported(LAYERS, format!("{count} layers"), "one layer")),
        }
        let longest =
            longest(keys, "ple.ngram_size")?.ok_or_else(|| keys.missing("ple.ngram_size"))?;
        let heads = (longest - 1) * keys.required_size("ple.heads_per_ngram")?;
        let end = keys.integer(END)?.ok_or_else(|| keys.missing(END))?;
        Ok(Some(Self {
            layers,
            longest,
            heads,
            row_len: keys.required_size("embedding_length_per_layer_input")?,
            taps: keys.required_size("ple.conv_kernel")?,
            end_of_text: end.try_into().map_err(|_| keys.bad_value(END, end, "a token id"))?,
            constants: Some([
                keys.integers("ple.layer_multipliers", longest)?,
                keys.integers("ple.head_offsets", heads)?,
                keys.integers("ple.head_vocab_sizes", heads)?,
            ]),
        }))
    }

    pub fn from_hf(config: &Json, layer_count: usize) -> Result<Option<Self>> {
        const LAYERS: &str = "ple_layer_ids";
        const WIDTH: &str = "ple_embed_dim";
        let layers = layers(config, LAYERS, config.ids(LAYERS)?, 1, layer_count)?;
        if layers.is_empty() {
            return Ok(None);
        }
        let longest = longest(config, "ngram_size")?.unwrap_or(3);
        let heads = (longest - 1) * config.size("heads_per_ngram")?.unwrap_or(8);
        let width = config.size(WIDTH)?.unwrap_or(config.required_size("hidden_size")?);
        if !width.is_multiple_of(heads) {
            return Err(config.bad_value(WIDTH, width, format!("a multiple of the {heads} heads")));
        }
        let end = config.ids("eos_token_id")?.first().copied();
        Ok(Some(Self {
            layers,
            longest,
            heads,
            row_len: width / heads,
            taps: config.size("ple_conv_kernel_size")?.unwrap_or(4),
            end_of_text: end.ok_or_else(|| config.missing("eos_token_id"))?,
            constants: None,
        }))
    }

    pub fn is_in_layer(&self, index: usize) -> bool {
        self.layers.contains(&index)
    }

    pub fn load(&self, loader: &mut Loader, streams: usize) -> Result<NgramBlock> {
        let table = self.table(loader)?;
        let (width, all) = (loader.shape.width, streams * loader.shape.width);
        Ok(NgramBlock {
            key: loader.matrix(["ple_key", "ple.key_proj"], all, table.width())?,
            value: loader.matrix(["ple_value", "ple.value_proj"], width, table.width())?,
            norms: [
                loader.norm(["ple_norm_key", "ple.norm_key"], all)?,
                loader.norm(["ple_norm_query", "ple.norm_query"], all)?,
                loader.norm(["ple_norm_conv", "ple.norm_conv"], all)?,
            ],
            convolution: loader.convolution(["ple_conv1d", "ple.conv1d"], all, self.taps)?,
            table: Arc::new(table),
        })
    }

    fn table(&self, loader: &mut Loader) -> Result<NgramTable> {
        let prefix = loader.in_layer("ple.ple_embedding.");
        let mut list = |name, len| loader.tensors.integers(&format!("{prefix}{name}"), len);
        let [multipliers, starts, lengths] = match &self.constants {
            Some(constants) => constants.clone(),
            None => [
                list("layer_multipliers", self.longest)?,
                list("ngram_heads_offsets", self.heads)?,
                list("ngram_heads_vocab_sizes", self.heads)?,
            ],
        };
        // Safetensors may have the rows in numbered shards.
        let whole =
            loader.choose([GGUF_TABLE.to_owned(), format!("{prefix}ngram_embedding.weight")]);
        let shards = (0..).map(|index| format!("{prefix}ngram_embedding.shard_{index}.weight"));
        let mut names = Vec::from_iter(shards.take_while(|name| loader.tensors.contains(name)));
        if names.is_empty() {
            names.push(whole);
        }
        let part = |name: &String| -> Result<Matrix> {
            let rows = loader.tensors.rows(name)?;
            loader.tensors.matrix(name, rows, self.row_len)
        };
        let parts = names.iter().map(part).collect::<Result<_>>()?;
        let heads =
            starts.iter().zip(lengths).map(|(&start, len)| start..start.saturating_add(len));
        NgramTable::new(parts, multipliers, heads.collect(), self.end_of_text).map_err(|error| {
            Error::invalid(loader.tensors.path(), format!("tensor {}: {error}", names[0]))
        })
    }
}

fn longest(settings: &impl Settings, key: &str) -> Result<Option<usize>> {
    match settings.size(key)? {
        Some(size) if !(2..=NgramTable::MAX_TOKENS).contains(&size) => {
            Err(settings.unsupported(key, size, format!("2 to {}", NgramTable::MAX_TOKENS)))
        }
        size => Ok(size),
    }
}

/// The indices of layers that a file counts from `first`.
fn layers(
    settings: &impl Settings,
    key: &str,
    numbers: Vec<u32>,
    first: usize,
    count: usize,
) -> Result<Vec<usize>> {
    let index = |number: u32| {
        let index = (number as usize).checked_sub(first).filter(|&index| index < count);
        let expected = || format!("layers from {first} to {}", first + count - 1);
        index.ok_or_else(|| settings.bad_value(key, number, expected()))
    };
    numbers.into_iter().map(index).collect()
}
