//! Saying what serde and Rust's parsers found wrong with a value, without their names for types.

/// Whole complaints, and what they mean.
const PHRASES: [(&str, &str); 7] = [
    ("invalid digit found in string", "must be a whole number of 0 or more, in digits only"),
    ("cannot parse integer from empty string", "must be a whole number"),
    ("number too large to fit in target type", "is too large"),
    ("number too small to fit in target type", "is too small"),
    ("number would be zero for non-zero type", "must be at least 1"),
    ("provided string was not `true` or `false`", "must be true or false"),
    ("Failed to deserialize query string: ", ""),
];

/// What a value must be, from serde's word for it. Other expectations are in plain words already.
fn expectation(expected: &str) -> String {
    let (least, integer) = expected.strip_prefix("a nonzero ").map_or((0, expected), |integer| (1, integer));
    match integer {
        "u8" => format!("a whole number from {least} to 255"),
        "u16" => format!("a whole number from {least} to 65535"),
        "u32" => format!("a whole number from {least} to 4294967295"),
        "u64" | "usize" => format!("a whole number of {least} or more"),
        "i32" | "i64" => "a whole number".into(),
        "f64" => "a number".into(),
        "a boolean" => "true or false".into(),
        "a string" => "text".into(),
        "a sequence" => "a list".into(),
        "string or map" | "variant identifier" => "one of the names that it takes".into(),
        _ if integer == "a map" || integer.starts_with("struct ") => "an object".into(),
        _ => expected.into(),
    }
}

/// Rewrites a complaint about a value's type or range, and leaves any other as it is.
pub(crate) fn of_value(complaint: &str) -> String {
    let rewritten = ["invalid type: ", "invalid value: "].into_iter().find_map(|opening| {
        let (before, rest) = complaint.split_once(opening)?;
        let (found, expected) = rest.rsplit_once(", expected ")?;
        let found = match found {
            "sequence" => "a list",
            "map" => "an object",
            "unit value" => "null",
            _ => found.find(['`', '"']).map_or(found, |at| found[at..].trim_matches('`')),
        };
        Some(format!("{before}must be {}, not {found}", expectation(without_position(expected))))
    });
    rewritten.unwrap_or_else(|| complaint.into())
}

fn without_position(text: &str) -> &str {
    text.rsplit_once(" at line ").map_or(text, |(text, _)| text)
}

/// Rewrites an error that may end in a complaint of serde's, or of one of Rust's parsers. The names of fields that it
/// starts with stay.
pub fn in_plain_words(error: &str) -> String {
    if let Some((before, rest)) = error.split_once("unknown variant `")
        && let Some((found, choices)) = rest.rsplit_once("`, expected ")
    {
        return format!("{before}must be {}, not {found:?}", without_position(choices).replace('`', ""));
    }
    if let Some((before, _)) = error.split_once("unknown field `") {
        return format!("{before}there is no such field");
    }
    for (opening, problem) in [("missing field `", "is required"), ("duplicate field `", "is given twice")] {
        if let Some((before, rest)) = error.split_once(opening)
            && let Some((field, _)) = rest.split_once('`')
        {
            return in_plain_words(&format!("{}{field}: {problem}", before.trim_start_matches("body: ")));
        }
    }
    PHRASES.into_iter().fold(of_value(error), |text, (theirs, ours)| text.replace(theirs, ours))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::settings::{BackoffFields, FieldError, QueueFields};

    #[test]
    fn no_complaint_names_a_rust_type() {
        let limits = |count| json!({"limits": {"max_shard_message_count": count}});
        for (fields, expected) in [
            (
                limits(json!("10,000")),
                r#"limits.max_shard_message_count: must be a whole number of 1 or more, not "10,000""#,
            ),
            (limits(json!(0)), "limits.max_shard_message_count: must be a whole number of 1 or more, not 0"),
            (json!({"shards": 1.5}), "shards: must be a whole number from 0 to 65535, not 1.5"),
            (json!({"limits": 3}), "limits: must be an object, not 3"),
            (json!({"key_expression": []}), "key_expression: must be text, not a list"),
            (json!({"colour": 1}), "colour: there is no such field"),
            (
                json!({"dispatch_strategy": "fair"}),
                r#"dispatch_strategy: must be one of random, round_robin, least_inflight, not "fair""#,
            ),
        ] {
            let error = FieldError::read_json::<QueueFields>(fields.to_string().as_bytes()).unwrap_err();
            assert_eq!(in_plain_words(&error.to_string()), expected);
        }
        let missing = FieldError::read_json::<BackoffFields>(b"{}").unwrap_err();
        assert_eq!(in_plain_words(&missing.to_string()), "first_delay: is required");
    }
}
