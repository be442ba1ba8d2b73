//! The ops that carry a state from token to token.

use kvern_formats::{Activation, HeadSharing};
use kvern_ops::{
    BufferId, CacheId, Convolve, Error, GatedDeltaNet, GatedLinearAttn, Region, Result,
};

use super::{Binding, Bindings, Planner, Step, check_groups, named};
use crate::shader::{Shader, THREADS, wgsl};

/// The heads whose strips divide evenly among a workgroup's registers.
const HEAD_SIZES: [usize; 2] = [64, 128];
/// The columns of a head's state that a workgroup holds.
const STRIP: usize = 32;
/// The tokens that pass through workgroup memory at a time. Gated linear attention also keeps each
/// thread's output there, and so has room for fewer.
const LINEAR_CHUNK: usize = 8;
const DELTA_CHUNK: usize = 16;

/// One kernel over square states, whose inputs have `width` columns.
struct Heads {
    count: usize,
    size: usize,
    width: usize,
    chunk: usize,
}

impl Heads {
    /// `inputs` are those of which a workgroup reads a whole head. Of `value` it reads its strip.
    fn shader(&self, inputs: &[&'static str]) -> Result<Shader> {
        let &Self { count, size, width, chunk } = self;
        if !HEAD_SIZES.contains(&size) {
            return Err(Error::Unsupported(format!(
                "a GPU takes recurrent heads of 64 or 128, not {size}"
            )));
        }
        check_groups("recurrent heads", count)?;
        let shader = Shader::new()
            .count("HEADS", count)
            .count("SIZE", size)
            .count("INPUT_QUADS", width / 4)
            .count("CHUNK", chunk)
            .file(wgsl!("recurrent/span"));
        let inputs = inputs.iter().map(|&name| (name, size)).chain([("value", STRIP)]);
        Ok(inputs.fold(shader, |shader, (name, columns)| {
            shader
                .count(format_args!("{name}_QUADS"), columns / 4)
                .count(format_args!("{name}_LOADS"), (chunk * columns / 4).div_ceil(THREADS))
                .file_as(name, wgsl!("recurrent/chunk"))
        }))
    }

    fn step(&self, dispatch: usize) -> Step {
        let (strips, heads) = (self.size / STRIP, self.count);
        Box::new(move |tables, launches| {
            launches.push(dispatch, [strips, heads, tables.spans.segments], &[tables.spans.start]);
        })
    }
}

fn bindings<const N: usize>(state: CacheId, buffers: [(&str, BufferId); N]) -> Bindings {
    let mut bindings = named(buffers.map(|(name, id)| (name, Binding::Buffer(id))));
    bindings.extend(named([("states", Binding::Cache(state, Region::Slots))]));
    bindings
}

impl Planner<'_, '_> {
    pub(super) fn convolve(&mut self, op: &Convolve) -> Result<Step> {
        let width = self.program.buffer(op.input)?.width;
        let shader = (Shader::new().activation(op.activation)?)
            .count("WIDTH", width)
            .count("TAPS", op.taps.len() / width)
            .count("DILATION", op.dilation)
            .file(wgsl!("recurrent/span"))
            .file(wgsl!("recurrent/convolve"));
        let mut bindings = bindings(op.state, [("input", op.input), ("output", op.output)]);
        bindings.extend(named([("taps", Binding::Constants(self.constants(&op.taps)))]));
        let dispatch = self.dispatch("convolve", shader, bindings);
        Ok(Box::new(move |tables, launches| {
            let spans = tables.spans;
            let grid = [width.div_ceil(THREADS), spans.longest, spans.segments];
            launches.push(dispatch, grid, &[spans.start]);
        }))
    }

    pub(super) fn gated_linear_attn(&mut self, op: &GatedLinearAttn) -> Result<Step> {
        let (count, size) = (op.heads, op.head_size);
        let heads = Heads { count, size, width: count * size, chunk: LINEAR_CHUNK };
        let parts = THREADS / (STRIP / 4);
        let shader = (heads.shader(&["query", "key", "gate"])?)
            .count("PARTS", parts)
            .count("OWN_QUADS", size / 4 / parts)
            .float("SCALE", op.scale)
            .file(wgsl!("recurrent/linear"));
        let buffers = [
            ("query_input", op.query),
            ("key_input", op.key),
            ("value_input", op.value),
            ("gate_input", op.gate),
            ("output", op.output),
        ];
        Ok(heads.step(self.dispatch("gated linear attention", shader, bindings(op.state, buffers))))
    }

    pub(super) fn gated_delta_net(&mut self, op: &GatedDeltaNet) -> Result<Step> {
        let (size, width) = (op.head_size, self.program.buffer(op.input)?.width);
        let heads = Heads { count: op.heads(), size, width, chunk: DELTA_CHUNK };
        let shader = (heads.shader(&["query", "key"])?.activation(Activation::Sigmoid)?)
            .count("KEY_HEADS", op.key_heads)
            .constant("IS_TILED", op.sharing == HeadSharing::Tiled)
            .count("OWN_QUADS", size / 4 / (THREADS / STRIP))
            .float("EPSILON", GatedDeltaNet::EPSILON)
            .file(wgsl!("recurrent/delta"));
        let buffers = [
            ("query_input", op.input),
            ("key_input", op.input),
            ("value_input", op.input),
            ("alpha", op.alpha),
            ("beta", op.beta),
            ("output", op.output),
        ];
        let mut bindings = bindings(op.state, buffers);
        bindings.extend(named([("rates", Binding::Constants(self.constants(&op.rates)))]));
        Ok(heads.step(self.dispatch("gated delta net", shader, bindings)))
    }
}
