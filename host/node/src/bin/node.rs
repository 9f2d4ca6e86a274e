//! The `node` command.

fn main() -> std::process::ExitCode {
    weir_node::main()
}
