//! Fixed paths and names.

pub const HOSTNAME: &str = "blitz";

/// Inside the sandbox: the folder that holds all that blitz itself provides.
pub const OWN: &str = "/run/blitz";
pub const INIT: &str = "/run/blitz/init";
pub const PYTHON_START: &str = "/run/blitz/start.py";
pub const PYTHON_PRELOAD: &str = "/run/blitz/preload.py";
pub const PRELOAD_MODULES: &str = "/run/blitz/preload-modules.txt";
pub const PYTHON_IMAGE: &str = "/run/blitz/image.py";
pub const BASH_START: &str = "/run/blitz/start.bash";
pub const NODE_ENTRY: &str = "/run/blitz/entry.mjs";
pub const NODE_START: &str = "/run/blitz/start.cjs";
pub const PYTHON_ENV: &str = "/run/blitz/env";
/// Above every script, so that ES modules find their packages too.
pub const NODE_MODULES: &str = "/node_modules";
pub const NODE_WARM_UP: &str = "/run/blitz/warm-up.ts";
pub const CERTIFICATES: &str = "/run/blitz/certificates.crt";
/// The one folder that a build writes.
pub const BUILD: &str = "/run/blitz/build";
/// Without namespaces, these stand in for `/tmp` and `/dev/shm`.
pub const BARE_TMP: &str = "/.tmp";
pub const BARE_SHM: &str = "/.shm";
/// And this holds the cleaned `/etc`, for programs that can be told where to look.
pub const BARE_ETC: &str = "/run/blitz/etc";
/// Where the init answers DNS queries.
pub const NAME_SERVER: std::net::Ipv4Addr = std::net::Ipv4Addr::new(127, 0, 0, 53);
pub const BIN: &str = "/run/blitz/bin";
pub const HOME: &str = "/run/blitz/home";
pub const SKILLS: &str = "/run/blitz/skills";

/// The arguments that make `blitzd` act as the launcher or the init.
pub const LAUNCH_ARGUMENT: &str = "__launch";
pub const INIT_ARGUMENT: &str = "__init";

/// The launcher's private tmpfs, in which it lays out a sandbox.
pub mod stage {
    /// Where a backend's program finds the stage. The other names are relative to it.
    pub const PATH: &str = "/run";
    pub const ROOT: &str = "root";
    /// The backend's program, and what it needs beside it.
    pub const PROGRAM: &str = "program";
    pub const BUNDLE: &str = "bundle";
    pub const STATE: &str = "state";
    /// Overlay layers and output folders.
    pub const SCRATCH: &str = "scratch";

    /// Where gVisor's late mounts arrive. Each has the same name beneath the sandbox's first root.
    pub fn late(writable: bool) -> &'static str {
        if writable { ".late-rw" } else { ".late-ro" }
    }

    /// The absolute path of one of the above.
    pub fn path(name: &str) -> String {
        format!("{PATH}/{name}")
    }
}

/// The folders of one overlay, beneath its folder in the scratch space.
pub mod layer {
    /// Lies over the real folder, and hides or replaces entries of it.
    pub const MASK: &str = "mask";
    /// Receives what the script writes.
    pub const UPPER: &str = "upper";
    pub const WORK: &str = "work";
}
