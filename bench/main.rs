//! Times whole processes beside their peers, in one run, and prints the ratios. See docs/performance.md.

mod bulk;
mod changes;
mod commands;
mod environments;
mod fleet;
mod interfaces;
mod load;
mod machine;
mod network;
mod peers;
mod report;
mod rig;
mod service;
mod sharing;
mod skills;
mod warm;

use std::path::PathBuf;

use clap::Parser;

use crate::rig::Rig;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Suite = fn(&Rig) -> Result;

const SUITES: [(&str, Suite); 12] = [
    ("warm", warm::measure),
    ("load", load::measure),
    ("bulk", bulk::measure),
    ("interfaces", interfaces::measure),
    ("fleet", fleet::measure),
    ("changes", changes::measure),
    ("skills", skills::measure),
    ("environments", environments::measure),
    ("network", network::measure),
    ("sharing", sharing::measure),
    ("commands", commands::measure),
    ("service", service::measure),
];

#[derive(Parser)]
struct Arguments {
    /// Which suites to run [default: all]
    #[arg(value_parser = SUITES.map(|(name, _)| name))]
    suites: Vec<String>,
    /// How often each quick command is timed
    #[arg(long, default_value_t = 30)]
    rounds: usize,
    /// The interpreter for blitz and its peers alike
    #[arg(long, default_value = "/usr/bin/python3")]
    python: PathBuf,
    /// A Node that strips types, to time beside the one on PATH
    #[arg(long)]
    node: Option<PathBuf>,
    /// Only these backends
    #[arg(long, default_values = ["gvisor", "bubblewrap", "landlock"])]
    sandbox: Vec<String>,
    /// `cargo bench` passes it
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result {
    let Arguments { suites, rounds, python, node, sandbox, .. } = Arguments::parse();
    for (name, measure) in
        SUITES.into_iter().filter(|(name, _)| suites.is_empty() || suites.iter().any(|each| each == name))
    {
        report::heading(name);
        measure(&Rig::new(rounds, python.clone(), node.clone(), sandbox.clone())?)?;
    }
    Ok(())
}
