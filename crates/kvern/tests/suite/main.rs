//! The engine, end to end on a tiny model. These tests are one program, so that they link once
//! and share the GPU's compiled shaders.

mod allocation;
mod batching;
mod checkpoints;
mod company;
mod drafts;
mod families;
mod generation;
mod layer_types;
mod logits;
mod memory;
mod placement;
mod prefix_cache;
mod prompt_outputs;
mod requests;
mod sampler;
mod saved_state;
mod scorer;
mod sequences;
mod support;
mod text_file;
mod tiers;
