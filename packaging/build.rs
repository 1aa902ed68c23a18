//! Links `blitz` at a fixed address. Most of its code serves MCP and the fleet, and relocating that would slow every start.

fn main() {
    println!("cargo::rustc-link-arg-bin=blitz=-no-pie");
    println!("cargo::rerun-if-changed=packaging/build.rs");
}
