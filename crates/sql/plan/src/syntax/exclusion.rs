//! `EXCLUDE CURRENT ROW` in a window's frame, as the rows before that row and those after it.

use datafusion::sql::sqlparser::{
    ast::{
        Expr, Function, Ident, Value, WindowFrame, WindowFrameBound as Bound, WindowFrameUnits,
        WindowType,
    },
    keywords::Keyword,
    tokenizer::{Token, TokenWithSpan},
};
use noetl_core::Result;

use super::{
    names::last_part,
    template::{expr_like, unsupported},
};

/// The parser knows no `EXCLUDE`, so it becomes the name of a window that this one builds on.
const MARK: &str = "EXCLUDE CURRENT ROW";

pub(super) fn mark(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let keyword = |token: &TokenWithSpan| match &token.token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    };
    if tokens.iter().all(|token| keyword(token) != Keyword::EXCLUDE) {
        return tokens;
    }
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    let (mut marked, mut opened) = (Vec::<TokenWithSpan>::new(), Vec::new());
    for token in tokens {
        if token.token == Token::LParen {
            opened.push(marked.len());
        } else if token.token == Token::RParen
            && let Some(start) = opened.pop()
            && marked[start..].last_chunk().is_some_and(|last| {
                last.each_ref().map(keyword) == [Keyword::EXCLUDE, Keyword::CURRENT, Keyword::ROW]
            })
            && marked[..start].last().map(keyword) == Some(Keyword::OVER)
        {
            marked.truncate(marked.len() - 3);
            marked.insert(
                start + 1,
                TokenWithSpan::new(Token::make_word(MARK, Some('"')), token.span),
            );
        }
        marked.push(token);
    }
    marked
}

/// `None` unless the call's window is marked.
pub(super) fn respell(function: &Function) -> Result<Option<Expr>> {
    let Some(WindowType::WindowSpec(window)) = &function.over else { return Ok(None) };
    if window.window_name.as_ref().is_none_or(|name| name.value != MARK) {
        return Ok(None);
    }
    let refused = || {
        unsupported(
            "EXCLUDE CURRENT ROW, but for count, sum, avg, min or max over ROWS around the current one,",
        )
    };
    let Some(WindowFrame { units: WindowFrameUnits::Rows, start_bound, end_bound }) =
        &window.window_frame
    else {
        return Err(refused());
    };
    let one = || Some(Box::new(Expr::value(Value::Number("1".into(), false))));
    let is_here = |bound: &Bound| match bound {
        Bound::Preceding(count) | Bound::Following(count) => {
            count.as_ref().is_some_and(|count| count.to_string() == "0")
        }
        Bound::CurrentRow => true,
    };
    let mut sides = Vec::new();
    match start_bound {
        here if is_here(here) => {}
        Bound::Preceding(_) => sides.push((start_bound.clone(), Bound::Preceding(one()))),
        _ => return Err(refused()),
    }
    match end_bound.as_ref().filter(|end| !is_here(end)) {
        None => {}
        Some(end @ Bound::Following(_)) => sides.push((Bound::Following(one()), end.clone())),
        _ => return Err(refused()),
    }
    let of_sides = |name: &str| {
        let over = |(start_bound, end): (Bound, Bound)| {
            let mut window = window.clone();
            window.window_name = None;
            window.window_frame = Some(WindowFrame {
                units: WindowFrameUnits::Rows,
                start_bound,
                end_bound: Some(end),
            });
            Expr::Function(Function {
                name: vec![Ident::new(name)].into(),
                over: Some(WindowType::WindowSpec(window)),
                ..function.clone()
            })
        };
        let both = match name {
            "count" => "($0 + $1)",
            "sum" => "coalesce($0 + $1, $0, $1)",
            "min" => "least($0, $1)",
            "max" => "greatest($0, $1)",
            _ => return Err(refused()),
        };
        match sides.len() {
            0 => Err(refused()),
            count => expr_like(
                if count == 1 { "$0" } else { both },
                &Vec::from_iter(sides.iter().cloned().map(over)),
                None,
            ),
        }
    };
    match last_part(&function.name).as_str() {
        "avg" => expr_like(
            "($0 / CAST(nullif($1, 0) AS numeric))",
            &[of_sides("sum")?, of_sides("count")?],
            None,
        )
        .map(Some),
        name => of_sides(name).map(Some),
    }
}
