//! `kvern serve` as its clients meet it: the built binary on a free port, with the tiny model.

mod access;
mod chat;
mod completion;
mod errors;
mod lifetime;
mod slots;
mod structure;
mod support;
