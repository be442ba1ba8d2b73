//! `kvern serve` as its clients meet it: the built binary on a free port, with the tiny model.

mod access;
mod chat;
mod completion;
mod cuda;
mod drafts;
mod embeddings;
mod errors;
mod lifetime;
mod limits;
mod log;
mod reports;
mod schemas;
mod slots;
mod structure;
mod support;
mod tiers;
