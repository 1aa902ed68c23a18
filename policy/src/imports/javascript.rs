//! The imports of a JavaScript or TypeScript script, and what it takes to run it.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::Regex;

use super::{Imports, MAX_FILES, Runner, programs};
use crate::skill::{Folder, Language, Shebang, join_inner, text_of};

const BUILT_IN: &str = "assert async_hooks buffer child_process cluster console constants crypto dgram diagnostics_channel dns \
    domain events fs http http2 https inspector module net os path perf_hooks process punycode querystring readline repl stream \
    string_decoder sys timers tls trace_events tty url util v8 vm wasi worker_threads zlib";

macro_rules! pattern {
    ($text:expr) => {{
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new($text).unwrap());
        &*PATTERN
    }};
}

pub(super) fn follow(script: &str, code: String, folder: &impl Folder, found: &mut Imports) {
    let files = &folder.manifest().files;
    let mut need = |runner: Runner| found.runner = runner.max(found.runner);
    for word in Shebang::parse(code.as_bytes()).iter().flat_map(|line| line.arguments.iter().chain([&line.program])) {
        match word.rsplit('/').next() {
            Some("bun") => need(Runner::Bun),
            Some("tsx" | "ts-node") => need(Runner::Tsx),
            _ => {}
        }
    }
    let mut seen = HashSet::from([script.to_owned()]);
    let mut pending = vec![(script.to_owned(), code)];
    let vendored = list_vendored_packages(folder);
    let mut exported_types = HashMap::<String, HashSet<String>>::new();
    while let Some((path, code)) = pending.pop() {
        // Without a final terminator, the search from each unclosed comment would scan the rest of the file.
        let code = code + "\n// */";
        let code = pattern!(r"(?m)^\s*(?:/\*(?s:.*?)\*/|//.*)").replace_all(&code, "");
        let is_typescript = Language::from_file_name(&path) == Some(Language::TypeScript);
        found.programs.extend(programs::in_code(&code));
        let asks_first = pattern!(r"typeof Bun\b|versions\.bun").is_match(&code);
        if !asks_first
            && pattern!(r#"\bBun\.[a-zA-Z$]|from\s*["']bun["':]|import\.meta\.(?:dir|path|file|main|env)\b"#)
                .is_match(&code)
        {
            need(Runner::Bun);
        }
        if is_typescript && pattern!(r#"["']-y["'],\s*["']bun["']|spawn(?:Sync)?\(\s*["']bun["']"#).is_match(&code) {
            need(Runner::Bun);
        }
        let makes_values = pattern!(concat!(
            r"(?m)^\s*(?:export\s+)?(?:const\s+)?(?:enum|namespace)\s+\w|^\s*@\w+[(\n]|^import \w+ = ",
            r"|constructor\s*\([^)]*\b(?:private|public|protected|readonly)\s"
        ));
        if is_typescript {
            // Node takes a file with `import` for an ES module, which lacks these.
            let mixes_modules = pattern!(r"(?m)^(?:import|export) ").is_match(&code)
                && pattern!(r"\b(?:__dirname|__filename|require\.main|require\()").is_match(&code)
                && !code.contains("import.meta");
            need(if mixes_modules || makes_values.is_match(&code) { Runner::Tsx } else { Runner::TypeStripping });
            found.awaits_at_top |= !path.ends_with(".mts")
                && pattern!(r"(?m)^(?:(?:export )?(?:const|let|var) [^=\n]*= *)?await ").is_match(&code);
        }
        // What follows a backtick may be a template that only quotes some code.
        let certain_until = code.find('`').unwrap_or(code.len());
        let statements = pattern!(
            r#"(?m)^(?:(?:import|export)\s*(?<names>[\w\s{},*$]*?)\s*from\s*|import\s*|(?<require>(?:const|let|var)\s[\w\s{},:$]*=\s*require\(\s*))["'](?<from>[^"'\n]+)["']"#
        );
        let later = pattern!(r#"\b(?:import|require)\(\s*["']([^"'\n]+)["']\s*\)"#).captures_iter(&code);
        found.optional.extend(later.filter_map(|call| package_named(&call[1], &vendored)));
        for statement in statements.captures_iter(&code) {
            let (from, names) = (&statement["from"], statement.name("names").map_or("", |names| names.as_str()));
            if names.starts_with("type ") {
                continue;
            }
            if !from.starts_with('.') {
                let is_certain = statement.get(0).is_some_and(|whole| whole.start() < certain_until);
                if is_certain { &mut found.required } else { &mut found.optional }
                    .extend(package_named(from, &vendored));
                continue;
            }
            let Some(exact) = join_inner(&path, from) else { continue };
            let endings =
                ["", ".ts", ".js", ".mjs", ".tsx", "/index.ts", "/index.js"].map(|end| format!("{exact}{end}"));
            let as_source = exact.strip_suffix("js").map(|stem| format!("{stem}ts"));
            let Some(next) = endings.into_iter().chain(as_source).find(|each| files.contains_key(each)) else {
                continue;
            };
            let types = exported_types.entry(next.clone()).or_insert_with(|| {
                let text = text_of(folder, &next).unwrap_or_default();
                let types = pattern!(r"(?m)^export (?:interface|type) (\w+)").captures_iter(&text);
                let types = types.map(|found| found[1].to_owned()).collect();
                if seen.len() < MAX_FILES && seen.insert(next.clone()) {
                    pending.push((next.clone(), text));
                }
                types
            });
            // Stripping cannot tell a type from a value among the names that are imported.
            let mut imported = names.split([',', '{', '}']).filter_map(|name| name.split_whitespace().next());
            let takes_type = imported.any(|name| types.contains(name));
            if takes_type || (next != exact && statement.name("require").is_none()) {
                need(Runner::Tsx);
            }
        }
    }
}

/// The names of the packages in the skill's own `node_modules` directories.
fn list_vendored_packages(folder: &impl Folder) -> HashSet<&str> {
    let package_paths = folder.manifest().files.keys().flat_map(|path| path.split("node_modules/").skip(1));
    let find_name_end = |path: &str| Some(path.match_indices('/').nth(usize::from(path.starts_with('@')))?.0);
    package_paths.filter_map(|path| Some(&path[..find_name_end(path)?])).collect()
}

/// The package that an import names, unless Node or the skill has it.
fn package_named(from: &str, vendored: &HashSet<&str>) -> Option<String> {
    let package = from.split('/').take(if from.starts_with('@') { 2 } else { 1 }).collect::<Vec<_>>().join("/");
    let is_package =
        !from.contains(':') && !from.starts_with(['.', '/', '#', '~']) && !from.starts_with("@/") && from != "bun";
    (is_package && !BUILT_IN.split_whitespace().any(|name| name == package) && !vendored.contains(&*package))
        .then_some(package)
}
