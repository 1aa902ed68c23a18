//! The manual's commands work as they are written.

use crate::world::*;

fn blocks<'a>(text: &'a str, kind: &str) -> Vec<&'a str> {
    text.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(kind)?.strip_prefix('\n')).collect()
}

/// Runs each `console` block of a page in a copy of `examples/`. Lines with `$ ` are commands, and every other
/// line must be among what they print. `…` stands for any text.
fn follow(page: &str) -> usize {
    let mut w = if page.ends_with("environments.md") { World::online("auto") } else { World::new() };
    w.prepend_path(built("blitz").parent().unwrap());
    let _broker = page.ends_with("fleet.md").then(|| crate::nats::Nats::start(&mut w, &[]));
    w.host_sh(&format!("cp -r {}/examples/. .", repository().display()));
    let text = w.read(repository().join(page));
    let blocks = blocks(&text, "console");
    for block in &blocks {
        let commands: Vec<&str> = block.lines().filter_map(|line| line.strip_prefix("$ ")).collect();
        let printed = w.host_sh(&format!("exec 2>&1\n{}", commands.join("\n")));
        let expected = block.lines().filter(|line| !line.starts_with("$ "));
        expected.flat_map(|line| line.split('…')).for_each(|part| assert_has(&printed, part));
    }
    blocks.len()
}

#[test]
fn every_console_block_runs() {
    let docs = std::fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().file_name());
    let pages = docs.map(|name| format!("docs/{}", name.display())).filter(|name| name.ends_with(".md"));
    assert!(pages.chain(["README.md".into()]).map(|page| follow(&page)).sum::<usize>() >= 4);
}

#[test]
fn the_settings_and_front_matter_that_it_shows_load() {
    let w = World::new();
    let shown = |page: &str, kind: &str| {
        let text = w.read(repository().join(format!("docs/{page}.md")));
        Vec::from_iter(blocks(&text, kind).into_iter().map(String::from))
    };
    let settings = ["policy", "network", "running"].map(|page| shown(page, "toml")).concat();
    assert_eq!(settings.len(), 4);
    for text in settings {
        w.settings(&text);
        w.ok("skills list");
    }
    let [front_matter, input] = shown("skills", "yaml").try_into().unwrap();
    w.write("skills/triage/SKILL.md", front_matter.replace("scripts:", &format!("{input}scripts:")));
    w.write("skills/triage/scripts/list.py", "");
    assert_has(&w.ok("skills check"), "Checked 1 skill: 0 errors, 0 warnings");
}

#[test]
fn every_test_that_the_threat_model_names_exists() {
    let page = std::fs::read_to_string(repository().join("docs/threat-model.md")).unwrap();
    let named: Vec<_> = page.split('`').filter_map(|code| code.rsplit_once("::")).collect();
    assert!(!named.is_empty());
    for (module, test) in named {
        let source =
            std::fs::read_to_string(repository().join(format!("tests/e2e/{}.rs", module.replace("::", "/")))).unwrap();
        assert!(source.contains(&format!("fn {test}(")) || source.contains(&format!("mod {test} {{")), "{test}");
    }
}
