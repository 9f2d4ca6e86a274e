//! Compiles `weir.evm.v1`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/weir/evm");
    let descriptors = protox::compile(["weir/evm/v1/matches.proto"], ["../../proto"])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}
