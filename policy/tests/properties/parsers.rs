//! Whatever people type is read alike however it was saved, and never ends in a panic or a weaker default.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use blitz_policy::imports::Imports;
use blitz_policy::packages::{NpmRequirement, PythonRequirement};
use blitz_policy::settings::{SettingsFile, Size};
use blitz_policy::skill::Skill;
use blitz_policy::{HostPattern, Network, Tier};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use crate::{Files, skill};

const FIELDS: &[&str] = &[
    "name: tool",
    "description: Use when: needed",
    "allowed-tools: Read, Bash(git:*)",
    "metadata:\n  count: 3\n  list: [a, b]",
    "license: >\n  Two\n  lines",
    "unknown: [1",
    "agents: [a]",
    "scripts:\n- name: b\n  language: shell\n  inline_code: |\n    echo 1\n    echo 2",
];
const PIECES: &[&str] = &[
    "---\n", "\n", "  ", "- ", ": ", "[", "]", "{", "}", "'", "\"", "&a ", "*a", "|", "#", "name", "scripts", "é", "\t",
];

/// Python, and the modules that it cannot do without.
const CODE: &[(&str, &str)] = &[
    ("import z.b as c, d  # import no", "z d"),
    ("from e import (f,\n    g)", "e"),
    ("import h; import \\\n  i", "h i"),
    ("import own", "deep"),
    ("text = '''\nimport no\n\\''''", ""),
    ("text = \"é # \\\"\"", ""),
    ("try:\n    import no\nexcept ImportError: import no", ""),
    ("if x: pass; import no", ""),
];
const SCRAPS: &[&str] = &[
    "import ",
    "from ",
    ".",
    "a",
    "é",
    "\n",
    " ",
    "'",
    "\"",
    "\\",
    "(",
    ")",
    "{",
    "}",
    "[",
    "]",
    ":",
    ",",
    "=",
    "#",
    "-r ",
    "@",
    "/",
    "`",
    "# /// script\n",
    "# ///\n",
    "dependencies",
    "\"packages\"",
    "[[package]]\n",
    "[project]\n",
    "--hash=",
    "node_modules/",
    ";",
];
const FILES: &[&str] = &[
    "scripts/a.py",
    "scripts/a.ts",
    "requirements.txt",
    "pyproject.toml",
    "uv.lock",
    "package.json",
    "package-lock.json",
    "bun.lock",
];

properties! {
    #[test]
    fn line_endings_and_a_bom_change_nothing(fields in subsequence(FIELDS, 0..FIELDS.len()).prop_shuffle(), ending in select(&["\r\n", "\r"][..])) {
        let tidy = format!("---\n{}\n---\nThe\nbody\n", fields.join("\n"));
        let [clean, saved] = [tidy.clone(), format!("\u{feff}{}", tidy.replace('\n', ending))].map(|text| skill(&text));
        prop_assert_eq!(format!("{:?}", (saved.definition, saved.scripts)), format!("{:?}", (clean.definition, clean.scripts)));
    }

    #[test]
    fn no_other_field_can_cost_a_skill_its_tier(
        before in prop::collection::vec(select(PIECES), 0..12), after in prop::collection::vec(select(PIECES), 0..12)
    ) {
        let hints = "execution_hints:\n  requires_human_approval: true";
        let junk = |pieces: Vec<&str>| pieces.concat().replace("---\n", "");
        let loaded = skill(&format!("---\nnote: x{}\n{hints}\nother: {}\n---\n", junk(before), junk(after)));
        let is_text = loaded.definition.problems.iter().all(|problem| problem.message != "unknown key `other`");
        prop_assert!(loaded.check_readable().is_err() || loaded.definition.hints.tier == Some(Tier::MandatoryApproval) || is_text);
    }

    #[test]
    fn a_problem_names_a_line_of_the_file(pieces in prop::collection::vec(select(PIECES), 0..40)) {
        let text = format!("---\n{}\n---\n", pieces.concat());
        for problem in skill(&text).definition.problems {
            prop_assert!((1..=text.lines().count()).contains(&problem.line) && !problem.fix.is_empty(), "{problem:?}");
        }
    }

    #[test]
    fn a_slip_in_a_settings_key_names_the_right_one(
        key in select(&["max_timeout_seconds", "env_passthrough", "undeclared_writes", "trusted_hashes"][..]), at in 3..12usize
    ) {
        let text = format!("[skills.policy]\n{}{} = 1", &key[..at], &key[at + 1..]);
        let hint = SettingsFile::parse(text.as_bytes(), "config.toml").unwrap_err().hint;
        prop_assert!(hint.starts_with(&format!("Did you mean `{key}`")), "{hint}");
    }

    #[test]
    fn a_requirement_that_is_taken_is_plain_and_reads_back(text in r"[aB1_.-]{1,3}(\[[a_, -]{0,4}\])?([aB12_.*=<>~, @/:;-]{0,6}|[<>=~]=[12.*]{1,4})(; ?(extra|os_name|python_version) ?(==|<|~=|in) ?'[a3._*]{0,3}')?") {
        if let Ok(python) = text.parse::<PythonRequirement>() {
            prop_assert!(!python.text.contains(['/', '@']) && !python.text.starts_with(['-', '.']));
            prop_assert_eq!(python.text.parse::<PythonRequirement>().map(|again| again.name), Ok(python.name));
        }
        if let Ok(npm) = text.parse::<NpmRequirement>() {
            prop_assert!(!npm.range.contains(['/', ':', '@']) && !npm.name.starts_with(['-', '.']));
            prop_assert_eq!(npm.to_string().parse(), Ok(npm));
        }
    }

    #[test]
    fn a_host_that_is_taken_reads_back(text in r"[a-bA-B0-2*.:\[\]]{1,12}") {
        if let Ok(host) = text.parse::<HostPattern>() {
            prop_assert_eq!(host.to_string().parse(), Ok(host));
        }
    }

    #[test]
    fn a_size_reads_back(number in 1..1000u64, power in 0..5u32) {
        let size = Size(number << (10 * power));
        prop_assert_eq!(size.to_string().parse(), Ok(size));
    }
}

properties! {
    #[test]
    fn imports_are_found_outside_strings_and_never_within(lines in prop::collection::vec(0..CODE.len(), 0..12), crlf: bool) {
        let code: String = lines.iter().map(|index| format!("{}\n", CODE[*index].0)).collect();
        let code = if crlf { code.replace('\n', "\r\n") } else { code };
        let files = Files::new(&[("SKILL.md", "---\nname: tool\n---\n"), ("scripts/a.py", &code), ("scripts/own.py", "import deep")]);
        let found = Imports::of(&Skill::load("tool", &files).scripts[0], &files);
        prop_assert_eq!(found.required, lines.iter().flat_map(|index| CODE[*index].1.split_whitespace().map(String::from)).collect());
    }

    #[test]
    fn any_text_in_a_script_or_a_manifest_is_read_without_a_panic(
        pieces in prop::collection::vec(select(SCRAPS), 0..30), name in select(FILES)
    ) {
        let files = Files::new(&[("SKILL.md", "---\nname: tool\n---\n"), ("scripts/z.sh", ""), (name, &pieces.concat())]);
        for script in Skill::load("tool", &files).scripts {
            prop_assert!(Imports::of(&script, &files).required.iter().all(|name| !name.is_empty()));
            let listed = (*script.packages).as_ref().map(|packages| packages.list()).unwrap_or_default();
            prop_assert!(listed.iter().all(|each| !each.starts_with('-') && !each.contains("://")));
        }
    }

    #[test]
    fn a_closed_address_stays_closed_in_every_spelling(
        start in select(&[[127, 0], [10, 9], [172, 16], [172, 31], [192, 168], [169, 254], [100, 64], [0, 0], [224, 0]][..]), rest: [u8; 2], port in 1..u16::MAX
    ) {
        let address = Ipv4Addr::new(start[0], start[1], rest[0], rest[1]);
        let embedded = |prefix: u128, shift: u32| IpAddr::from(Ipv6Addr::from_bits(prefix | u128::from(address.to_bits()) << shift));
        let exact = format!("{address}:{port}");
        let named = |host: String| Network::Hosts([host.parse().unwrap()].into());
        for spelling in [address.into(), address.to_ipv6_mapped().into(), embedded(0x64_ff9b << 96, 0), embedded(0x2002 << 112, 80)] {
            prop_assert!(!Network::Public(Default::default()).allows(&spelling.to_string(), Some(port)));
            prop_assert!(!named("*.example.com".into()).allows_address(spelling, port, false));
        }
        prop_assert!(named(exact.clone()).allows_address(address.to_ipv6_mapped().into(), port, false));
        prop_assert!(!named(exact.clone()).allows_address(address.into(), port + 1, false));
    }
}

#[test]
fn hosts_match_by_name_wildcard_and_port() {
    let network = Network::Hosts(["API.example.com", "*.cdn.example:443"].map(|host| host.parse().unwrap()).into());
    let cases = [
        ("api.example.com.", 80),
        ("a.b.cdn.example", 443),
        ("cdn.example", 443),
        ("xcdn.example", 443),
        ("a.cdn.example", 80),
        ("api.example.com.evil.example", 80),
    ];
    assert_eq!(cases.map(|(host, port)| network.allows(host, Some(port))), [true, true, false, false, false, false]);
    let addresses =
        ["93.184.216.34", "2606:2800::1", "fe80::1", "fd00::1", "::1"].map(|address| address.parse().unwrap());
    assert_eq!(addresses.map(|address| network.allows_address(address, 443, false)), [true, true, false, false, false]);
    assert!(!network.allows_address(addresses[0], 443, true));
}
