//! How a field holds special characters: in quotes, or after backslashes.

/// What the databases write for NULL, between tabs.
pub(super) const NULL: &str = "\\N";

/// Appends what a quoted field stands for, or returns false if it is malformed.
pub(super) fn unquote(field: &[u8], out: &mut Vec<u8>) -> bool {
    let [b'"', inner @ .., b'"'] = field.trim_ascii_end() else { return false };
    let mut rest = inner;
    while let Some(at) = memchr::memchr(b'"', rest) {
        if rest.get(at + 1) != Some(&b'"') {
            return false;
        }
        out.extend_from_slice(&rest[..=at]);
        rest = &rest[at + 2..];
    }
    out.extend_from_slice(rest);
    true
}

fn escaped(letter: u8) -> Option<u8> {
    Some(match letter {
        b't' => b'\t',
        b'n' => b'\n',
        b'r' => b'\r',
        b'b' => 8,
        b'v' => 11,
        b'f' => 12,
        b'0' => 0,
        b'\\' | b'\'' => letter,
        _ => return None,
    })
}

/// Appends what a field with backslashes stands for, and says whether each was an escape. One that is
/// none stays.
pub(super) fn unescape(field: &[u8], out: &mut Vec<u8>) -> bool {
    let (mut rest, mut is_valid) = (field, true);
    while let Some(at) = memchr::memchr(b'\\', rest) {
        let byte = rest.get(at + 1).copied().and_then(escaped);
        out.extend_from_slice(&rest[..at]);
        out.push(byte.unwrap_or(b'\\'));
        is_valid &= byte.is_some();
        rest = &rest[at + 1 + usize::from(byte.is_some())..];
    }
    out.extend_from_slice(rest);
    is_valid
}

/// Whether a reader that has to recognise the dialect could take this text for more than itself.
pub(crate) fn is_special(text: &[u8]) -> bool {
    text.trim_ascii().is_empty() || text.iter().any(|byte| b",;|\t\"\r\n\\\x1a".contains(byte))
}
