//! The programs that a script appears to start.

use std::sync::LazyLock;

use regex::Regex;

/// Programs that scripts often start and that machines often lack.
const OFTEN_MISSING: &str = "aws|az|bc|chromium|convert|curl|docker|dot|exiftool|ffmpeg|ffprobe|gcc|gcloud|gh|git|gs|jq|kubectl|\
    libreoffice|magick|make|pandoc|pdfinfo|pdflatex|pdftoppm|pdftotext|qpdf|rg|rsync|soffice|sqlite3|tesseract|tmux|unzip|wget|xelatex|yq|zip";

/// The first word given to a call that starts a process, and any of the usual ones that begins a list.
pub(super) fn in_code(code: &str) -> Vec<String> {
    static START: LazyLock<Regex> = LazyLock::new(|| {
        let calls = r"subprocess\.\w+|os\.system|\b(?:exec|execFile|spawn)Sync|\bexecFile|\bspawn";
        Regex::new(&format!(
            r#"(?:{calls})\(\s*\[?\s*["'`]([a-z][\w.+-]*)["'` ]|=\s*\[\s*["']({OFTEN_MISSING})["']\s*[,\]]"#
        ))
        .unwrap()
    });
    START.captures_iter(code).map(|found| found.extract::<1>().1[0].into()).collect()
}

pub(super) fn in_shell(code: &str) -> Vec<String> {
    static COMMAND: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(&format!(r"(?:^|[|;&]|\$\(|\b(?:if|then|do|exec)\s)\s*({OFTEN_MISSING})\s")).unwrap()
    });
    let lines = code.lines().filter(|line| !line.trim_start().starts_with('#'));
    lines.flat_map(|line| COMMAND.captures_iter(line)).map(|found| found[1].into()).collect()
}
