//! Compiles the Firehose-compatible messages and services.

use std::{env, error::Error, fs, path::Path};

use prost::Message;

const FILES: [&str; 3] =
    ["sf/bstream/v1/bstream.proto", "sf/ethereum/transform/v1/transforms.proto", "sf/firehose/v2/firehose.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../proto/sf");
    let descriptors = protox::compile(FILES, ["../../proto"])?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("sf.bin"), descriptors.encode_to_vec())?;
    let builder = tonic_prost_build::configure().bytes(".").extern_path(".google.protobuf.Any", "crate::pb::Any");
    Ok(builder.compile_fds(descriptors)?)
}
