//! Splits text at a separator. `str::split` and `memchr` cost more to start than a short part
//! takes to cross, so a separator of one byte is found a word at a time.

const WORD_BYTES: usize = 8;
const LOW_BITS: u64 = u64::from_le_bytes([0x7F; WORD_BYTES]);

/// The separator is not empty.
#[inline]
pub(super) fn parts<'a>(text: &'a str, separator: &str) -> impl Iterator<Item = &'a str> {
    let mut places = Places { text: text.as_bytes(), read: 0, found: 0 };
    let mut next = Some(0);
    std::iter::from_fn(move || {
        let start = next?;
        let end = match separator.as_bytes() {
            [byte] => places.next(*byte),
            _ => text[start..].find(separator).map(|length| start + length),
        };
        next = end.map(|end| end + separator.len());
        Some(&text[start..end.unwrap_or(text.len())])
    })
}

struct Places<'a> {
    text: &'a [u8],
    read: usize,
    /// The top bit of each byte of the last word read that matches, and is not yet given.
    found: u64,
}

impl Places<'_> {
    #[inline(always)]
    fn next(&mut self, byte: u8) -> Option<usize> {
        while self.found == 0 {
            let rest = self.text.get(self.read..)?;
            let word = rest.first_chunk().copied().unwrap_or_else(|| {
                std::array::from_fn(|at| rest.get(at).copied().unwrap_or(!byte))
            });
            let differences = u64::from_le_bytes(word) ^ u64::from_le_bytes([byte; WORD_BYTES]);
            self.found = !(((differences & LOW_BITS) + LOW_BITS) | differences | LOW_BITS);
            self.read += WORD_BYTES;
        }
        let place = self.read - WORD_BYTES + self.found.trailing_zeros() as usize / 8;
        self.found &= self.found - 1;
        Some(place)
    }
}

#[cfg(test)]
mod tests {
    use super::parts;

    #[test]
    fn parts_are_those_of_the_standard_library() {
        let text = "/a//é/.0/¯long stretch without one//x\0/\u{7f}/";
        for (end, _) in text.char_indices() {
            for separator in ["/", "//", "é", ".", "\0", "\u{7f}"] {
                let text = &text[..end];
                assert!(parts(text, separator).eq(text.split(separator)), "{text:?} {separator:?}");
            }
        }
    }
}
