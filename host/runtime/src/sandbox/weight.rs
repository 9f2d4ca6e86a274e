//! Refuses a module that would take the compiler too much memory or time, before it is compiled.

use anyhow::{Result, ensure};
use wasmparser::{Parser, Payload};

const MAX_CODE_BYTES: u64 = 32 << 20;
const MAX_FUNCTIONS: u64 = 100_000;
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// The compiler keeps a table of each local at each branch, so a function costs about its locals times its size.
const MAX_LOCALS_BY_BYTES: u64 = 1 << 28;
const HELP: &str = "help: build it with optimisation, and split what is largest";

/// What cannot be parsed passes, since the compiler says better what is wrong with it.
pub fn check(module: &[u8]) -> Result<()> {
    let (mut code_bytes, mut functions) = (0, 0);
    for payload in Parser::new(0).parse_all(module).map_while(Result::ok) {
        let Payload::CodeSectionEntry(body) = payload else { continue };
        let bytes = body.as_bytes().len() as u64;
        let locals = body.get_locals_reader().into_iter().flatten().map_while(Result::ok);
        let locals = locals.map(|(count, _)| u64::from(count)).sum::<u64>();
        (code_bytes, functions) = (code_bytes + bytes, functions + 1);
        ensure!(functions <= MAX_FUNCTIONS, "it has more than the limit of {MAX_FUNCTIONS} functions\n{HELP}");
        ensure!(
            code_bytes <= MAX_CODE_BYTES,
            "it has more than the limit of {} MiB of code\n{HELP}",
            MAX_CODE_BYTES >> 20
        );
        ensure!(
            bytes <= MAX_FUNCTION_BYTES,
            "a function has {bytes} bytes, and the limit is {MAX_FUNCTION_BYTES}\n{HELP}"
        );
        ensure!(
            locals.saturating_mul(bytes) <= MAX_LOCALS_BY_BYTES,
            "a function has {locals} locals and {bytes} bytes, and the limit of their product is {MAX_LOCALS_BY_BYTES}\n{HELP}"
        );
    }
    Ok(())
}
