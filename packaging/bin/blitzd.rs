//! The `blitzd` daemon.

fn main() -> std::process::ExitCode {
    blitz_daemon::main()
}
