//! kvern's weight types and cache formats: layouts, tables and scalar codecs.
//!
//! Everything here is written to be read as a definition. The backends hold the fast versions,
//! take their tables and offsets from this crate, and are tested against it.
//!
//! ```
//! use kvern_formats::CacheType;
//!
//! let row: Vec<f32> = (0..64).map(|i| (i * i * 37 % 101 - 50) as f32).collect();
//! let mut bytes = vec![0; CacheType::Tbq4_0.row_bytes(row.len()).unwrap()];
//! CacheType::Tbq4_0.encode_row(&row, &mut bytes)?;
//! assert_eq!(bytes.len(), 36);
//!
//! let mut decoded = vec![0.0; row.len()];
//! CacheType::Tbq4_0.decode_row(&bytes, &mut decoded, false)?;
//! let squared_error: f32 = row.iter().zip(&decoded).map(|(a, b)| (a - b).powi(2)).sum();
//! assert!(squared_error < 0.02 * row.iter().map(|a| a * a).sum::<f32>());
//! # Ok::<(), kvern_formats::Error>(())
//! ```

#[cfg(target_endian = "big")]
compile_error!("kvern reads little-endian files in place, so it needs a little-endian target");

mod activation;
mod block;
mod bytes;
mod cache_type;
mod dense;
mod error;
mod experts;
mod layout;
mod metric;
mod ngrams;
mod page;
mod rope;
mod rotation;
mod row;
mod seal;
mod split_mix;
mod tensor;
mod weights;

pub use activation::Activation;
pub use bytes::SharedBytes;
pub use cache_type::CacheType;
pub use dense::{MAX_MAGNITUDE, finite};
pub use error::Error;
pub use experts::{Gating, MatrixStack, Mixture, Router, RoutingRule, SharedExpert};
pub use layout::{
    CacheLayout, MAX_HEAD_SIZE, PAGE_TOKENS, PageLayout, SINK_TOKENS, STRIP_COLUMNS, Side,
};
pub use rope::{Rope, RopePairing, Temperature};
pub use tensor::{HeadSharing, Matrix, Norm};
pub use weights::WeightType;

// What kvern's own crates build on. It changes with them, and is not for anyone else's.
#[doc(hidden)]
pub use {
    block::{BlockFormat, BlockScale, Packing, ScaleRule, qjl_signs},
    cache_type::Encoding,
    dense::{DenseType, to_f16},
    layout::{BLOCK_TOKENS, PAGE_BLOCKS, low_bits},
    metric::{KeyMetric, MetricTables},
    ngrams::NgramTable,
    rotation::{HOUSEHOLDER_SIZE, Rotation, householder_both_ways, householder_matrix},
    seal::{SCALE_TRIALS, SealedFormat},
    split_mix::SplitMix64,
    weights::{FP4_LEVELS, Grid, IQ1_DELTA, IQ4_LEVELS, mxfp4_scale, nvfp4_scale},
};
