//! The results, as Markdown tables.

use crate::rig::Samples;

#[derive(Clone, Copy)]
pub enum Target {
    /// Ours is at least this many times as fast.
    Faster(f64),
    /// Ours takes at most this many times as long.
    Within(f64),
    None,
}

pub fn heading(suite: &str) {
    println!(
        "\n### {suite}\n\n| Work | blitz: p50 (p99) | CPU, memory | Peer | p50 (p99) | CPU, memory | Ratio | Target |"
    );
    println!("|---|--:|--:|---|--:|--:|--:|---|");
}

fn number(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0))
}

fn cells(samples: &Samples) -> String {
    let tail = if samples.times.len() > 1 { format!(" ({})", number(samples.quantile(0.99))) } else { String::new() };
    let usage = samples.usage.map(|(cpu, memory)| format!("{:.0} ms, {:.0} MB", cpu.max(0.0), memory.max(0.0)));
    format!("{} ms{tail} | {}", number(samples.median()), usage.unwrap_or_default())
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "**missed**" }
}

pub fn compare(work: &str, ours: &Samples, peer: &str, theirs: &Samples, target: Target) {
    let (a, b) = (ours.median(), theirs.median());
    let (ratio, goal) = match target {
        Target::Faster(times) => (format!("{:.2}× as fast", b / a), format!("≥ {times}×, {}", verdict(b / a >= times))),
        Target::Within(times) => {
            (format!("{:.2}× the time", a / b), format!("≤ {times}×, {}", verdict(a / b <= times)))
        }
        Target::None => (format!("{:.2}× the time", a / b), String::new()),
    };
    println!("| {work} | {} | {peer} | {} | {ratio} | {goal} |", cells(ours), cells(theirs));
}

/// A figure that has a ceiling and no peer.
pub fn limit(work: &str, value: f64, unit: &str, most: f64) {
    println!("| {work} | {value:.2} {unit} | | | | | | ≤ {most} {unit}, {} |", verdict(value <= most));
}

/// A figure that has neither.
pub fn figure(work: &str, value: f64, unit: &str) {
    println!("| {work} | {value:.2} {unit} | | | | | | |");
}
