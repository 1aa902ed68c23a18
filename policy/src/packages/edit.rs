//! Adding a requirement to a manifest, in place of any for the same package. All else stays as it was written.

use jsonc_parser::cst::CstRootNode;

use super::{NpmRequirement, PythonRequirement};

/// Returns `None` unless `bytes` are UTF-8, or UTF-16 with a byte order mark.
pub fn decode_manifest(bytes: &[u8]) -> Option<String> {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (!has_errors).then(|| text.into())
}

fn listed(written: &str) -> Option<PythonRequirement> {
    written.split(['#', '\\']).next()?.trim_start_matches('\u{feff}').parse().ok()
}

/// Lines for other platforms or Pythons stay.
fn is_same(written: &str, added: &PythonRequirement) -> bool {
    let marker = |each: &PythonRequirement| each.text.split_once(';').map(|(_, marker)| marker.to_owned());
    listed(written).is_some_and(|each| each.name == added.name && marker(&each) == marker(added))
}

/// A bare name adds nothing to a requirement that is there already.
fn covers(written: &str, added: &PythonRequirement) -> bool {
    added.line() == added.name && listed(written).is_some_and(|each| each.name == added.name)
}

/// Whether a `pyproject.toml` is the place for them.
pub fn lists_dependencies(text: &str) -> bool {
    let Ok(file) = text.parse::<toml::Table>() else { return true };
    let is_dynamic = |project: &toml::Value| Some(project.get("dynamic")?.as_array()?.contains(&"dependencies".into()));
    file.get("project").is_some_and(|project| is_dynamic(project) != Some(true))
}

pub fn requirements(text: &str, added: &PythonRequirement) -> String {
    if text.lines().any(|line| covers(line, added)) {
        return text.into();
    }
    let ending = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let (mut lines, mut replacing, mut replaced) = (Vec::new(), false, false);
    let new = added.line();
    for line in text.lines() {
        if !replacing && !is_same(line, added) {
            lines.push(line);
            continue;
        }
        lines.extend((!replaced).then_some(new.as_str()));
        (replacing, replaced) = (line.trim_end().ends_with('\\'), true);
    }
    lines.extend((!replaced).then_some(new.as_str()));
    lines.join(ending) + ending
}

pub fn pyproject(text: &str, added: &PythonRequirement) -> Result<String, String> {
    let mut file: toml_edit::DocumentMut =
        text.parse().map_err(|error: toml_edit::TomlError| error.message().to_owned())?;
    let project = file.get_mut("project").and_then(toml_edit::Item::as_table_like_mut).ok_or("it has no [project]")?;
    let list = project.entry("dependencies").or_insert(toml_edit::value(toml_edit::Array::new()));
    let list = list.as_array_mut().ok_or("`dependencies` is not a list")?;
    if list.iter().filter_map(|each| each.as_str()).any(|each| covers(each, added)) {
        return Ok(text.into());
    }
    let known = list.iter().position(|each| each.as_str().is_some_and(|each| is_same(each, added)));
    match known {
        Some(index) => drop(list.replace(index, &added.text)),
        None => list.push(&added.text),
    }
    let edited = file.to_string();
    Ok(if text.contains("\r\n") { edited.replace("\r\n", "\n").replace('\n', "\r\n") } else { edited })
}

pub fn package_json(text: &str, added: &NpmRequirement) -> Result<String, String> {
    let text = if text.is_empty() { "{\n}\n" } else { text.trim_start_matches('\u{feff}') };
    let file = CstRootNode::parse(text, &Default::default()).map_err(|error| error.to_string())?;
    let dependencies = file.object_value().ok_or("it is not an object")?.object_value_or_set("dependencies");
    let range = if added.range == "latest" { "*" } else { &added.range };
    match dependencies.get(&added.name) {
        Some(_) if range == "*" => {}
        Some(known) => known.set_value(range.into()),
        None => drop(dependencies.append(&added.name, range.into())),
    }
    Ok(file.to_string())
}
