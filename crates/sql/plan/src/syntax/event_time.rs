//! Event-time syntax that the parser lacks, respelled in its tokens.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use crate::functions::{AS_OF_JOIN, LOOKUP_JOIN};

/// What ends the query of a view whose rows show only once they are final.
pub const EMIT_FINAL: &str = "EMIT ON WINDOW CLOSE";
const LOOKUP: &str = "FOR SYSTEM_TIME AS OF PROCTIME ( )";
const AS_OF: [&str; 4] = ["ASOF JOIN", "ASOF INNER JOIN", "ASOF LEFT JOIN", "ASOF LEFT OUTER JOIN"];

fn is(token: &TokenWithSpan, text: &str) -> bool {
    match &token.token {
        Token::Word(word) => word.quote_style.is_none() && word.value.eq_ignore_ascii_case(text),
        Token::LParen => text == "(",
        Token::RParen => text == ")",
        Token::Period => text == ".",
        _ => false,
    }
}

fn starts_with(tokens: &[TokenWithSpan], phrase: &str) -> bool {
    let mut tokens = tokens.iter();
    phrase.split(' ').all(|text| tokens.next().is_some_and(|token| is(token, text)))
}

fn drop_whitespace(tokens: &mut Vec<TokenWithSpan>) {
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
}

/// Takes [`EMIT_FINAL`] off the end, and says whether it was there.
pub fn strip_emit(tokens: &mut Vec<TokenWithSpan>) -> bool {
    drop_whitespace(tokens);
    while tokens.pop_if(|last| last.token == Token::SemiColon).is_some() {}
    let start = tokens.len().saturating_sub(EMIT_FINAL.split(' ').count());
    let is_there = starts_with(&tokens[start..], EMIT_FINAL);
    if is_there {
        tokens.truncate(start);
    }
    is_there
}

/// Makes `ASOF JOIN t ON …` and `JOIN t FOR SYSTEM_TIME AS OF PROCTIME() ON …` ordinary joins, whose
/// condition starts with a call that marks them. One with no `ON` is left for the parser to refuse.
pub(super) fn mark_joins(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    if !tokens.iter().any(|token| is(token, "ASOF") || is(token, "SYSTEM_TIME")) {
        return tokens;
    }
    drop_whitespace(&mut tokens);
    let mut marked: Vec<TokenWithSpan> = Vec::new();
    // For each open parenthesis: the marker that waits for its `ON`, and the tokens that it replaces.
    let mut waiting = vec![None];
    let mut dropped = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        marked.push(token.clone());
        let is_name =
            at > 0 && ["AS", "FROM", "JOIN", "."].iter().any(|word| is(&tokens[at - 1], word));
        let here = marked.len() - 1;
        match (&token.token, waiting.last_mut()) {
            (Token::LParen, _) => waiting.push(None),
            (Token::RParen, _) => _ = waiting.pop(),
            (_, Some(own))
                if !is_name && AS_OF.iter().any(|phrase| starts_with(&tokens[at..], phrase)) =>
            {
                *own = Some((AS_OF_JOIN, here..here + 1));
            }
            (_, Some(own)) if starts_with(&tokens[at..], LOOKUP) => {
                *own = Some((LOOKUP_JOIN, here..here + LOOKUP.split(' ').count()));
            }
            (_, Some(own)) if is(token, "ON") => {
                let Some((marker, replaced)) = own.take() else { continue };
                let call = [
                    Token::make_word(marker, None),
                    Token::LParen,
                    Token::RParen,
                    Token::make_keyword("AND"),
                ];
                marked.extend(call.map(|own| TokenWithSpan::new(own, token.span)));
                dropped.extend(replaced);
            }
            // A later join's `ON` is not its own.
            (_, Some(own)) if is(token, "JOIN") || is(token, "USING") => {
                own.take_if(|(marker, replaced)| {
                    *marker == LOOKUP_JOIN || here > replaced.start + 3 || is(token, "USING")
                });
            }
            _ => {}
        }
    }
    dropped.sort_unstable();
    let kept = marked.into_iter().enumerate().filter(|(at, _)| dropped.binary_search(at).is_err());
    kept.map(|(_, token)| token).collect()
}
