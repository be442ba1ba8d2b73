//! The ops in which each row stands alone.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{Activation, RopePairing};
use kvern_ops::{BufferId, Columns, Elementwise, Embed, Result, Rotate, StreamAction, Streams};

use super::Step;
use crate::constants::Constant;
use crate::header::shared_enum;
use crate::kernel::{Kernel, WARP};
use crate::source::Source;
use crate::tables::Table;

/// The number under which `activation.cuh` knows a function.
pub(crate) fn activation_code(activation: Activation) -> usize {
    Activation::ALL.iter().position(|&known| known == activation).expect("the list has them all")
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EmbedParameters {
    tiles: u64,
    grid: u64,
    tokens: u64,
    output: u64,
    cols: u32,
    scale: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SelectRows {
    input: u64,
    indices: u64,
    output: u64,
    width: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ElementwiseParameters {
    /// The input, the factor, the addend and the output.
    buffers: [u64; 4],
    input_width: u32,
    width: u32,
    columns: [u32; 4],
    activation: u32,
    scale: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RotateParameters {
    input: u64,
    output: u64,
    segments: u64,
    token_segments: u64,
    frequencies: u64,
    width: u32,
    head_size: u32,
    pairs: u32,
    has_adjacent_pairs: u32,
    strength: f32,
    period: u32,
}

shared_enum! {
    /// The kinds of [`StreamAction`].
    StreamStep {
        ReadStreams,
        AddRow,
        SpreadRow,
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StreamsParameters {
    /// The streams, the gates and the row.
    buffers: [u64; 3],
    count: u32,
    width: u32,
}

impl Step<'_> {
    pub(super) fn streams(&mut self, op: &Streams) {
        let kernel = Kernel::new("streams", 8);
        let [count, width] = op.shape(self.program);
        let (action, blocks) = match op.action {
            StreamAction::Read => (StreamStep::ReadStreams, width.div_ceil(kernel.threads)),
            StreamAction::Add => (StreamStep::AddRow, width.div_ceil(kernel.threads)),
            StreamAction::Spread => (StreamStep::SpreadRow, count),
        };
        let parameters = StreamsParameters {
            buffers: [op.streams, op.gates, op.row].map(|id| self.buffer(id)),
            count: count as u32,
            width: width as u32,
        };
        let kernel = kernel.with("action", action as usize);
        self.push(kernel.launch([self.rows(op.row), blocks, 1], 4 * WARP, parameters));
    }

    /// Adds rows that lie at an address to those of a buffer.
    pub(super) fn add_rows(&mut self, rows: u64, target: BufferId) {
        let (kernel, width) = (Kernel::new("elementwise", 8), self.width(target));
        let parameters = ElementwiseParameters {
            buffers: [rows, 0, self.buffer(target), self.buffer(target)],
            input_width: width as u32,
            width: width as u32,
            columns: [0, width as u32, 0, 1],
            activation: activation_code(Activation::Identity) as u32,
            scale: 1.0,
        };
        let grid = [self.rows(target), width.div_ceil(kernel.threads), 1];
        self.push(kernel.launch(grid, 0, parameters));
    }

    pub(super) fn elementwise(&mut self, op: &Elementwise) {
        let (kernel, width) = (Kernel::new("elementwise", 8), self.width(op.output));
        let Columns { offset, run, step, repeats, .. } =
            op.columns.unwrap_or(Columns::range(0, width));
        let buffers = [Some(op.input), op.factor, op.addend, Some(op.output)];
        let parameters = ElementwiseParameters {
            buffers: buffers.map(|id| id.map_or(0, |id| self.buffer(id))),
            input_width: self.width(op.input) as u32,
            width: width as u32,
            columns: [offset, run, step, repeats.min(width)].map(|count| count as u32),
            activation: activation_code(op.activation) as u32,
            scale: op.scale,
        };
        let grid = [self.rows(op.output), width.div_ceil(kernel.threads), 1];
        self.push(kernel.launch(grid, 0, parameters));
    }

    pub(super) fn rotate(&mut self, op: &Rotate) {
        let kernel = Kernel::new("rotate", 8);
        let width = self.width(op.output);
        let temperature = op.temperature_or_neutral();
        let parameters = RotateParameters {
            input: self.buffer(op.input),
            output: self.buffer(op.output),
            segments: self.table(Table::Segments),
            token_segments: self.table(Table::TokenSegments),
            frequencies: self.constant(Constant::Frequencies(op.rope.clone())),
            width: width as u32,
            head_size: op.head_size as u32,
            pairs: op.rope.pairs() as u32,
            has_adjacent_pairs: (op.rope.pairing() == RopePairing::Adjacent).into(),
            strength: temperature.strength,
            period: temperature.period as u32,
        };
        let grid = [self.shape.tokens, width.div_ceil(kernel.threads), 1];
        self.push(kernel.launch(grid, 0, parameters));
    }

    pub(super) fn embed(&mut self, op: &Embed) -> Result<()> {
        let source = Source::of_matrix(&op.table, None)?;
        let parameters = EmbedParameters {
            tiles: self.tiles(&source),
            grid: self.grid(&source),
            tokens: self.table(Table::Tokens),
            output: self.buffer(op.output),
            cols: op.table.cols() as u32,
            scale: op.scale,
        };
        let format = source.format.with_grid_at(0, 0);
        let kernel = format.specialise(Kernel::new("embed", 4), "first_");
        let grid = [self.shape.tokens, source.column_tiles(), 1];
        self.push(kernel.launch(grid, format.shared_bytes(), parameters));
        Ok(())
    }

    pub(super) fn select_rows(&mut self, input: BufferId, output: BufferId) {
        let (kernel, width) = (Kernel::new("select_rows", 8), self.width(input));
        let parameters = SelectRows {
            input: self.buffer(input),
            indices: self.table(Table::Outputs),
            output: self.buffer(output),
            width: width as u32,
            padding: 0,
        };
        let grid = [self.shape.outputs, width.div_ceil(kernel.threads), 1];
        self.push(kernel.launch(grid, 0, parameters));
    }
}
