//! A batch as it is written: JSON Lines, each a run request.

use blitz::{Code, Context, Object, OsText, Result, RunRequest};
use serde_json::{Map, Value, json};

use crate::messages::hash;

pub const MAX_LINES: usize = 1_000_000;

/// One job as it was asked for.
#[derive(Clone, Debug, Default)]
pub struct Line {
    pub request: RunRequest,
    /// The inputs. By default, the whole workspace.
    pub files: Option<Vec<OsText>>,
    /// A job is run once for each key, in whichever batch.
    pub key: Option<String>,
}

/// A line that makes no sense is a job that fails, and the others still run.
pub fn parse_lines(bytes: &[u8]) -> Result<Vec<Result<Line>>> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Code::InvalidInput.error("the batch is not UTF-8 text", "Save it as UTF-8."))?;
    let text = text.trim_start_matches('\u{feff}');
    if serde_json::from_str::<Vec<Map<String, Value>>>(text).is_ok() {
        let hint = "Write one request on each line, as `jq -c '.[]'` does.";
        return Err(Code::InvalidInput.error("the batch is a JSON array, and not JSON Lines", hint));
    }
    let lines = || text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    if lines().count() > MAX_LINES {
        return Err(Code::TooLarge.error(format!("a batch can have {MAX_LINES} jobs"), "Split it."));
    }
    let malformed = |number: usize, error: serde_json::Error| {
        let problem = error.to_string().replace(" at line 1 column", " at column");
        let hint = r#"Write it as {"skill": "NAME", "args": ["…"]}."#;
        Code::InvalidInput.error(format!("line {} is not a run request: {problem:.500}", number + 1), hint)
    };
    Ok(lines().map(|(number, line)| Line::parse(line).map_err(|error| malformed(number, error))).collect())
}

impl Line {
    fn parse(text: &str) -> serde_json::Result<Self> {
        let mut fields: Map<String, Value> = serde_json::from_str(text)?;
        let mut take = |names: &[&str]| names.iter().find_map(|name| fields.remove(*name)).unwrap_or_default();
        let (files, key) =
            (serde_json::from_value(take(&["files"]))?, serde_json::from_value(take(&["key", "idempotency_key"]))?);
        // The API takes it as text.
        fields
            .get_mut("input")
            .into_iter()
            .filter(|input| input.is_object() || input.is_array())
            .for_each(|input| *input = input.to_string().into());
        serde_json::from_value(fields.into()).map(|Object(request)| Self { request, files, key })
    }

    pub(crate) fn fingerprint(&self) -> String {
        let mut request = json!(self.request);
        // Fields that a later release adds must leave it as it is.
        let unset = json!(RunRequest::default());
        request.as_object_mut().into_iter().for_each(|fields| fields.retain(|name, value| *value != unset[name]));
        hash(json!([request, self.files]).to_string())
    }

    /// A line that names its workspace stands in that, and not in the caller's folder.
    pub(crate) fn context(&self, caller: &Context) -> Context {
        let from_here =
            |path: &OsText| caller.cwd.as_ref().map_or(path.clone(), |cwd| cwd.path().join(path.path()).into());
        match [&self.request.workspace, &self.request.cwd].map(|path| path.as_ref().map(from_here)) {
            [None, None] => caller.clone(),
            [workspace, cwd] => Context { workspace, cwd, env: caller.env.clone() },
        }
    }

    /// Refuses what a worker would not do, rather than leave it out.
    pub(crate) fn check(&self) -> Result<()> {
        let request = &self.request;
        let refusals = [
            (!request.command.is_empty(), "`command`, since nobody has reviewed that", "Make it a skill's script."),
            (!request.env.is_empty(), "`env`", "Variables and secrets are the worker's own. Use `args` or `input`."),
            (!request.read.is_empty(), "`read`", "Put the files in the workspace."),
            (request.from.is_some(), "`from`", "Apply that run first."),
            (request.keep, "`keep`", "Use `blitz apply` on its result."),
            (request.delivery.is_some(), "`delivery`", "Leave it out."),
        ];
        match refusals.into_iter().find(|(applies, ..)| *applies) {
            Some((_, what, hint)) => Err(Code::Unsupported.error(format!("a job cannot have {what}"), hint)),
            None if request.skill.is_none() => Err(Code::InvalidInput.error("the job names no skill", "Give `skill`.")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::messages::{Job, decode, id_of};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_batch_means_the_same_however_it_was_saved(args: Vec<String>, bom: bool, end in "(\r?\n *){1,3}") {
            let lines = args.iter().map(|arg| json!({"skill": "a", "args": [arg]}).to_string() + &end);
            let text = String::from_iter(bom.then(|| "\u{feff}".into()).into_iter().chain(lines));
            let parsed = parse_lines(text.as_bytes()).unwrap().into_iter().map(|line| line.unwrap().request.args[0].to_string());
            prop_assert_eq!(Vec::from_iter(parsed), args);
        }

        #[test]
        fn a_broken_line_spoils_no_other(broken in "[^\n\r\\x00\\s{][^\n\r\\x00]*") {
            let parsed = parse_lines(format!("{{\"skill\": \"a\"}}\n{broken}\n{{\"skill\": \"b\"}}").as_bytes()).unwrap();
            prop_assert_eq!(Vec::from_iter(parsed.iter().map(Result::is_ok)), [true, false, true]);
            prop_assert!(decode::<Job>(broken.as_bytes()).is_err());
        }

        #[test]
        fn any_key_is_one_part_of_a_subject(key: String) {
            let id = id_of(&key);
            prop_assert!(!id.is_empty() && !id.contains(|c: char| ".*>".contains(c) || c.is_whitespace() || c.is_control()));
            prop_assert_eq!(id_of(&id), id);
        }
    }
}
