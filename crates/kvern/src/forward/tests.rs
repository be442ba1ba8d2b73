//! Sharing buffers changes nothing that a family's ops see.

use std::collections::HashMap;
use std::path::Path;

use super::*;
use crate::ModelFiles;

/// The tiny model of each family.
fn models() -> Vec<Model> {
    let testdata = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata");
    let folders = std::fs::read_dir(testdata.join("families")).unwrap();
    let mut paths = Vec::from_iter(folders.map(|folder| folder.unwrap().path().join("model.gguf")));
    paths.retain(|path| path.exists());
    assert!(!paths.is_empty());
    paths.push(testdata.join("tiny-llama/hf"));
    paths.iter().map(|path| ModelFiles::open(path).unwrap().model().unwrap()).collect()
}

#[test]
fn every_op_finds_its_own_values_in_the_shared_buffers() {
    let options = SessionOptions::default();
    for model in models() {
        let builder = Builder::with_own_buffers(Limits::new(options.step_tokens, 1));
        let plain = Forward::build(&model, &options, builder).unwrap();
        let shared = Forward::new(&model, &options).unwrap();
        assert_eq!(shared.program.ops().len(), plain.program.ops().len());

        // By buffer: the value that was last written there.
        let mut contents = HashMap::new();
        for (op, plain_op) in shared.program.ops().iter().zip(plain.program.ops()) {
            let reads = || op.reads().into_iter().zip(plain_op.reads());
            assert!(reads().all(|(buffer, value)| contents[&buffer] == value), "{}", model.name);
            contents.extend(op.writes().into_iter().zip(plain_op.writes()));
            // A kernel may still be reading after it has begun to write.
            assert!(reads().all(|(buffer, value)| contents[&buffer] == value), "{}", model.name);
        }
        assert_eq!(contents[&shared.logits], plain.logits);
    }
}

#[test]
fn more_layers_take_no_more_buffers() {
    for model in models() {
        let buffer_bytes = |repeats| {
            let mut deeper = model.clone();
            deeper.layers = vec![model.layers.clone(); repeats].concat();
            Forward::new(&deeper, &SessionOptions::default()).unwrap().program.buffer_bytes()
        };
        assert_eq!(buffer_bytes(2), buffer_bytes(5), "{}", model.name);
    }
}
