fn main() {
    // `include_dir!` does not tell cargo about new files.
    for folder in ["abi/src", "macros/src", "sdk/src", "typescript/src", "python/weir"] {
        println!("cargo::rerun-if-changed=../../plugin-sdk/{folder}");
    }
}
