//! QRWKV6, from GGUF: Qwen2 with gated linear attention in place of all its attention.

use super::loader::{FEED_FORWARD_NORM, Loader, MIXER_NORM};
use super::shape::Shape;
use crate::error::{Error, ErrorKind, Result};
use crate::gguf::{Gguf, Section};
use crate::settings::Settings;
use crate::{Layer, Linear, Mixer, Model, RopeOptions, TimeMix};

pub(super) const ARCHITECTURE: &str = "rwkv6qwen2";
const BLENDS: usize = 5;

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    if *options != RopeOptions::default() {
        let cause = format!("{ARCHITECTURE} has no RoPE");
        return Err(Error::new(
            ErrorKind::BadOption,
            keys.path(),
            cause,
            "leave out the RoPE options",
        ));
    }
    keys.refuse_unless("rescale_every_n_layers", 0.0)?;
    keys.refuse_unless("token_shift_count", 1.0)?;
    let (width, head_size) =
        (keys.required_size("embedding_length")?, keys.required_size("wkv.head_size")?);
    if !width.is_multiple_of(head_size) {
        return Err(keys.bad_value("wkv.head_size", head_size, format!("a divisor of {width}")));
    }
    let shape = Shape { head_size, ..Shape::from_gguf_with_heads(keys, width / head_size, None)? };
    let ranks =
        [keys.required_size("time_mix_extra_dim")?, keys.required_size("time_decay_extra_dim")?];
    Loader::from_gguf(file, shape)?.finish(ARCHITECTURE, |loader, _| {
        let mixer = Mixer::TimeMix(time_mix(loader, ranks)?);
        Ok(Layer::new(mixer, loader.feed_forward(FEED_FORWARD_NORM)?))
    })
}

fn time_mix(loader: &mut Loader, [rank, decay_rank]: [usize; 2]) -> Result<TimeMix> {
    let Shape { width, kv_heads, head_size, .. } = loader.shape;
    let mut linear = |name, rows| {
        let has_bias = loader.contains([name; 2], ".bias");
        loader.linear([name; 2], rows, has_bias)
    };
    let query = linear("time_mix_receptance", width)?;
    let key = linear("time_mix_key", kv_heads * head_size)?;
    let value = linear("time_mix_value", kv_heads * head_size)?;

    let name = loader.full_name(["time_mix_w2"; 2], ".weight");
    let matrices = loader.tensors.matrices(&name, [BLENDS, width, rank])?;
    let shares = loader.values(["time_mix_lerp_fused"; 2], ".weight", &[BLENDS, 1, 1, width])?;
    let mut biases = shares.chunks(width);
    Ok(TimeMix {
        norm: loader.norm(MIXER_NORM, width)?,
        first_shares: loader.values(["time_mix_lerp_x"; 2], ".weight", &[width])?,
        shares_down: loader.matrix(["time_mix_w1"; 2], BLENDS * rank, width)?,
        shares_up: std::array::from_fn(|blend| Linear {
            matrix: matrices[blend].clone(),
            bias: biases.next().map(Into::into),
        }),
        decay_down: loader.matrix(["time_mix_decay_w1"; 2], decay_rank, width)?,
        decay_up: Linear {
            matrix: loader.matrix(["time_mix_decay_w2"; 2], width, decay_rank)?,
            bias: Some(loader.values(["time_mix_decay"; 2], ".weight", &[width])?),
        },
        query,
        key,
        value,
        gate: loader.matrix(["time_mix_gate"; 2], width, width)?,
        output: loader.matrix(["time_mix_output"; 2], width, width)?,
        head_size,
    })
}
