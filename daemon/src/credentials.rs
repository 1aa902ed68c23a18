//! Cutting credentials out of settings that a script otherwise needs.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::bytes::Regex;

pub fn replace(mut text: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut result = Vec::new();
    while let Some(at) = memchr::memmem::find(text, old) {
        result.extend([&text[..at], new].concat());
        text = &text[at + old.len()..];
    }
    [&result, text].concat()
}

/// Removes `user:password@` from URLs. For http(s) a bare user goes too, since tokens are often written there.
pub fn strip_urls(text: &[u8]) -> Cow<'_, [u8]> {
    static USER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?i-u)(https?://)[^/\s"']*@|(://)[^/\s"':]*:[^/\s"']*@"#).unwrap());
    USER.replace_all(text, &b"$1$2"[..])
}

/// Keeps only the sections that git needs to read a repository, and the keys in them that hold no secret.
pub fn strip_git_config(config: &[u8]) -> Vec<u8> {
    static SECTION: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?-u)^(?:\xEF\xBB\xBF)?\s*\[\s*([\w-]+)").unwrap());
    static KEPT: LazyLock<Regex> = LazyLock::new(|| {
        let names = "core|extensions|remote|branch|submodule|user|author|committer|init|index|diff|merge|pull|push|fetch|\
                     status|log|color|safe|feature|filter|pack|gc|rebase|blame|grep|i18n";
        Regex::new(&format!("(?i-u)^(?:{names})$")).unwrap()
    });
    static SECRET: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i-u)(?:^|\])\s*[\w-]*(?:token|pass|secret|auth|header|key|proxy|sshcommand)[\w-]*\s*=").unwrap()
    });
    let (mut in_kept_section, mut keep, mut continued) = (false, false, false);
    let mut kept = Vec::new();
    for line in config.split_inclusive(|byte| *byte == b'\n') {
        if !continued {
            let section = SECTION.captures(line);
            in_kept_section = section.as_ref().map_or(in_kept_section, |found| KEPT.is_match(&found[1]));
            keep = in_kept_section && !SECRET.is_match(line) && !matches!(line.trim_ascii().first(), Some(b'#' | b';'));
            if let Some(end) =
                line.iter().position(|byte| *byte == b']').filter(|_| section.is_some() && in_kept_section && !keep)
            {
                kept.extend([&line[..=end], b"\n"].concat());
            }
        }
        if keep {
            kept.extend(line);
        }
        continued = line.trim_ascii_end().ends_with(b"\\");
    }
    strip_urls(&kept).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn git_keeps_its_settings_and_loses_its_credentials() {
        let config = "[core]\n\tbare = false\n\tsshCommand = sshpass -p S3 ssh\n# old: S3\n[remote \"origin\"]\n\
            \turl = https://S3@example.com/a.git\n\tpushurl = ssh://git@example.com/a.git\n\
            [http \"https://example.com/\"]\n\textraheader = AUTHORIZATION: \\\n[core] S3\n\
            [url \"https://me:S3@example.com/\"]\n\tinsteadOf = x\n[github]\n\tpat = S3\n[user] apiToken = S3\n\tname = A\n";
        assert_eq!(
            String::from_utf8(strip_git_config(config.as_bytes())).unwrap(),
            "[core]\n\tbare = false\n[remote \"origin\"]\n\turl = https://example.com/a.git\n\
             \tpushurl = ssh://git@example.com/a.git\n[user]\n\tname = A\n"
        );
    }
}
