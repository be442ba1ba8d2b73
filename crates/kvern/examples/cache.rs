//! The `kv4` cache and its attention in another engine, with no model: store 1,024 keys and values,
//! and then get one value back by its key.
//!
//!     cargo run --release --example cache

use kvern::formats::{CacheLayout, PAGE_TOKENS, Rope, RopePairing};
use kvern::ops::{Append, Attend, Attention, Batch, Capacity, Limits, Program, Rows, Span};
use kvern::{CacheType, Device, DeviceChoice};

const TOKENS: usize = 1024;
const HEAD_SIZE: usize = 128;
const WANTED: usize = 300;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // One layer of one head. The keys come with their positions applied, so RoPE turns nothing.
    let mut program = Program::new(Limits::new(TOKENS, 1));
    let mut buffer = || program.add_buffer(Rows::Tokens, HEAD_SIZE);
    let [query, key, value, output] = [buffer()?, buffer()?, buffer()?, buffer()?];
    let cache = program.add_cache(CacheLayout::new(CacheType::Kv4, CacheType::Kv4, 1, HEAD_SIZE)?);
    let attention = Attention::new([query, key, value], cache, 1);
    program.push(Append::new(attention.clone(), Rope::new(RopePairing::Halves, Vec::new())))?;
    program.push(Attend::new(attention, 1.0, output))?;

    // Pages are the caller's to hand out. This sequence takes slot 0 and the first pages.
    let pages = Vec::from_iter(0..(TOKENS / PAGE_TOKENS) as u32);
    let mut executor = Device::open(&DeviceChoice::Auto, None)?.backend().load(&program)?;
    executor.reserve(Capacity::new(pages.len(), 1))?;

    let mut random = fastrand::Rng::with_seed(0);
    let mut rows = || Vec::from_iter((0..TOKENS * HEAD_SIZE).map(|_| 2.0 * random.f32() - 1.0));
    let [mut queries, keys, values] = [rows(), rows(), rows()];
    let (wanted, last) = (WANTED * HEAD_SIZE..(WANTED + 1) * HEAD_SIZE, (TOKENS - 1) * HEAD_SIZE..);
    queries[last.clone()].copy_from_slice(&keys[wanted.clone()]);
    for (buffer, rows) in [(query, &queries), (key, &keys), (value, &values)] {
        executor.write(buffer, bytemuck::cast_slice(rows))?;
    }
    let mut batch = Batch::default();
    batch.push(Span::new(&[0; TOKENS], 0, 0, &pages))?;
    executor.run(&batch, 0..program.ops().len())?;

    let mut outputs = vec![0f32; TOKENS * HEAD_SIZE];
    executor.read(output, bytemuck::cast_slice_mut(&mut outputs))?;
    let pairs = outputs[last].iter().zip(&values[wanted]);
    let error = (pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>() / HEAD_SIZE as f32).sqrt();
    println!("The cache takes {} bytes.", executor.memory().cache);
    println!("Value {WANTED} came back with an RMS error of {error:.3}.");
    assert!(error < 0.1, "any other value is off by about 0.8");
    Ok(())
}
