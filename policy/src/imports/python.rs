//! The imports of a Python script, and of the skill's own modules that it loads.

use std::collections::HashSet;

use super::{Imports, MAX_FILES, package_of, programs};
use crate::skill::{Folder, join_inner, text_of};

/// Looking for the files of a module takes time quadratic in the length of its name.
const MAX_MODULE_NAME_BYTES: usize = 256;

/// The logical lines, with each string cut down to `""`, and with no comments.
fn logical_lines(code: &str) -> Vec<String> {
    let (mut lines, mut line, mut depth) = (Vec::new(), String::new(), 0usize);
    let mut rest = code;
    while let Some(next) = rest.chars().next() {
        let mut length = next.len_utf8();
        match next {
            '#' => length = rest.find('\n').unwrap_or(rest.len()),
            '"' | '\'' => {
                let quote = ["\"\"\"", "'''"].into_iter().find(|long| rest.starts_with(long)).unwrap_or(&rest[..1]);
                let (bytes, mut at) = (rest.as_bytes(), quote.len());
                while at < bytes.len() && !bytes[at..].starts_with(quote.as_bytes()) {
                    at += if bytes[at] == b'\\' { 2 } else { 1 };
                }
                length = (at + quote.len()).min(rest.len());
                line += "\"\"";
            }
            '\\' if rest[1..].trim_start_matches('\r').starts_with('\n') => length = rest.find('\n').unwrap_or(0) + 1,
            '\n' if depth == 0 => lines.push(std::mem::take(&mut line)),
            '\n' | '\r' => line.push(' '),
            _ => {
                depth = (depth + usize::from("([{".contains(next))).saturating_sub(usize::from(")]}".contains(next)));
                line.push(next);
            }
        }
        rest = &rest[length..];
    }
    lines.into_iter().chain([line]).filter(|line| !line.trim().is_empty()).collect()
}

struct Import {
    /// With any leading dots.
    module: String,
    /// What is taken from it, which may be modules too.
    names: Vec<String>,
}

/// `None` for any other statement.
fn parse(statement: &str) -> Option<Vec<Import>> {
    let first_words = |list: &str| -> Vec<String> {
        list.trim_matches([' ', '(', ')'])
            .split(',')
            .filter_map(|part| part.split_whitespace().next())
            .map(String::from)
            .collect()
    };
    let imports = match statement.split_once(char::is_whitespace)? {
        ("import", list) => first_words(list).into_iter().map(|module| Import { module, names: Vec::new() }).collect(),
        ("from", rest) => {
            let (module, list) = rest.split_once(" import")?;
            vec![Import { module: module.trim().into(), names: first_words(list) }]
        }
        _ => return None,
    };
    let is_name = |name: &String| {
        name == "*" || (!name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.".contains(c)))
    };
    let is_module = |name: &String| name.len() <= MAX_MODULE_NAME_BYTES && is_name(name);
    imports.iter().all(|each| is_module(&each.module) && each.names.iter().all(is_name)).then_some(imports)
}

pub(super) fn follow(script: &str, code: String, folder: &impl Folder, found: &mut Imports) {
    let files = &folder.manifest().files;
    // Scripts put any of their skill's folders on the path.
    let own: HashSet<&str> = (files.keys().filter(|path| [".py", ".so", ".pyc"].iter().any(|end| path.ends_with(end))))
        .flat_map(|path| path.split('/').filter_map(|part| part.split('.').next()))
        .collect();
    let mut seen = HashSet::from([script.to_owned()]);
    let mut pending = vec![(script.to_owned(), code)];
    let mut changes_path = false;
    while let Some((path, code)) = pending.pop() {
        found.programs.extend(programs::in_code(&code));
        let mut is_leading = path == script;
        for line in logical_lines(&code) {
            changes_path |= line.contains("sys.path") || line.contains("addsitedir") || line.contains("sys.modules");
            let is_certain = !line.starts_with(char::is_whitespace)
                && !line.split(';').next().is_some_and(|first| first.contains(':'));
            for statement in line.split(';').map(str::trim) {
                let Some(imports) = parse(statement) else {
                    is_leading &= statement.trim_start_matches(['r', 'R', 'u']) == "\"\"" || statement.is_empty();
                    continue;
                };
                for Import { module, names } in imports {
                    let top = module.split('.').next().unwrap_or_default();
                    found.is_module |= top.is_empty() && path == script;
                    let modules = own_files(script, &path, &module, &names, folder);
                    // A folder named after a package is more often about that package than a copy of it.
                    let is_own = top.is_empty()
                        || !modules.is_empty()
                        || (own.contains(top) && (changes_path || package_of(top).is_none()));
                    is_leading &= is_certain && !is_own;
                    if is_leading {
                        let from = || format!("from {module} import {}", names.join(", "));
                        found.leading.push(if names.is_empty() { format!("import {module}") } else { from() });
                    }
                    if !is_own {
                        // With its path changed, it may find modules of its own anywhere.
                        let is_required = is_certain && (!changes_path || package_of(top).is_some());
                        if is_required { &mut found.required } else { &mut found.optional }.insert(top.into());
                    }
                    for next in modules
                        .into_iter()
                        .filter(|next| is_certain && seen.len() < MAX_FILES && seen.insert(next.clone()))
                    {
                        pending.extend(text_of(folder, &next).map(|code| (next, code)));
                    }
                }
            }
        }
    }
}

/// The skill's files that an import in `importer` loads.
fn own_files(script: &str, importer: &str, module: &str, names: &[String], folder: &impl Folder) -> Vec<String> {
    let plain = module.trim_start_matches('.');
    let bases = match module.len() - plain.len() {
        0 => vec![join_inner(script, ""), Some(String::new())],
        dots => vec![join_inner(importer, &"../".repeat(dots - 1))],
    };
    let in_base = |base: String| {
        let mut stems = vec![base];
        for part in plain.split('.').filter(|part| !part.is_empty()) {
            stems.push(format!("{}/{part}", stems[stems.len() - 1]));
        }
        let last = stems[stems.len() - 1].clone();
        let stems = stems.into_iter().skip(1).chain(names.iter().map(|name| format!("{last}/{name}")));
        let paths = stems.flat_map(|stem| [format!("{stem}.py"), format!("{stem}/__init__.py")]);
        paths
            .map(|path| path.trim_start_matches('/').to_owned())
            .filter(|path| folder.manifest().files.contains_key(path))
            .collect::<Vec<_>>()
    };
    bases.into_iter().flatten().map(in_base).find(|paths| !paths.is_empty()).unwrap_or_default()
}
