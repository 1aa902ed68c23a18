//! The `blitz` command.

fn main() -> std::process::ExitCode {
    blitz_cli::main().into()
}
