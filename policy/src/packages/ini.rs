//! The settings format of `pip.conf` and `.npmrc`.

use std::collections::BTreeMap;

/// Adds the keys of `text` to `settings`, replacing earlier values. The items of a list are joined by spaces.
///
/// Keys under `[install]` take precedence over those under `[global]`, and other sections are skipped.
pub fn read_ini(text: &str, settings: &mut BTreeMap<String, String>) {
    let mut sections = [BTreeMap::<String, String>::new(), BTreeMap::new()];
    let (mut section_index, mut key, mut key_indent) = (Some(0), String::new(), 0);
    let mut has_sections = false;
    for line in text.lines().filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with(['#', ';'])) {
        let (content, indent) = (line.trim(), line.len() - line.trim_start().len());
        if content.starts_with('[') {
            section_index = ["[global]", "[install]"].iter().position(|name| *name == content);
            has_sections = true;
            key.clear();
            continue;
        }
        let Some(section) = section_index.map(|index| &mut sections[index]) else { continue };
        // Only pip has sections, continuation lines and `key: value`.
        if has_sections
            && indent > key_indent
            && let Some(value) = section.get_mut(&key)
        {
            append_item(value, content);
            continue;
        }
        let Some((name, value)) = content.split_once(|c| c == '=' || (has_sections && c == ':')) else { continue };
        let (name, is_list) = name.trim().strip_suffix("[]").map_or((name.trim(), false), |name| (name, true));
        if name.len() > 1000 {
            continue;
        }
        key = if name.contains(['/', '@']) { name.into() } else { name.to_lowercase().replace('_', "-") };
        key_indent = indent;
        let entry = section.entry(key.clone()).or_default();
        if !is_list {
            entry.clear();
        }
        let is_comment_start = |index: &usize| value[..*index].ends_with(char::is_whitespace);
        let comment_start = value.match_indices(['#', ';']).map(|(index, _)| index).find(is_comment_start);
        append_item(entry, value[..comment_start.unwrap_or(value.len())].trim().trim_matches(['"', '\'']));
    }
    settings.extend(sections.into_iter().flatten());
}

fn append_item(list: &mut String, item: &str) {
    if !list.is_empty() {
        list.push(' ');
    }
    list.push_str(item);
}
