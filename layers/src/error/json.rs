use std::{error::Error, fmt};

/// serde's complaints that go on to quote the body, and end with what was expected.
const QUOTING: [&str; 5] =
    ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"];
/// Those that name only parts of the program's own types.
const HARMLESS: [&str; 3] =
    ["missing field `", "duplicate field `", "data did not match any variant of untagged enum "];

/// A `serde_json` error without the body's values, since reasons are logged and stored in the
/// clear. The whole error is its source, for `find_error`.
pub(crate) struct JsonError(pub(crate) serde_json::Error);

impl fmt::Display for JsonError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = self.0.to_string();
        if !self.0.is_data() || HARMLESS.iter().any(|start| whole.starts_with(start)) {
            return f.write_str(&whole);
        }
        let place = format!(" at line {} column {}", self.0.line(), self.0.column());
        let complaint = whole.strip_suffix(&place).unwrap_or(&whole);
        let kind = QUOTING.iter().find(|start| complaint.starts_with(**start));
        // The quoted value comes first and may hold these words too, so only the last are serde's.
        let expected = complaint
            .rsplit_once(", expected ")
            .filter(|_| !complaint.ends_with("there are no variants"))
            .filter(|_| !complaint.ends_with("there are no fields"));
        match (kind, expected) {
            (Some(kind), Some((_, expected))) => write!(f, "{kind}, expected {expected}{place}"),
            (Some(kind), None) => write!(f, "{kind}{place}"),
            // A type's own complaint may say anything.
            (None, _) => write!(f, "a value that its type refuses{place}"),
        }
    }
}

impl fmt::Debug for JsonError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JsonError").field(&self.to_string()).finish()
    }
}

impl Error for JsonError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}
