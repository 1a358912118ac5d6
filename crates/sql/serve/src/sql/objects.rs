//! The syntax of the statements that name or drop any kind of object, and of those that make schemas,
//! sequences and functions.

use datafusion::sql::sqlparser::{
    ast::{DataType, ObjectName, SequenceOptions},
    parser::Parser,
    tokenizer::Token,
};
use noetl_pb::ObjectKind;

use super::{
    Granting, Kind, RoleOption,
    cursor::list,
    words::{Parsed, Words},
};

pub(crate) enum Ddl {
    CreateSchema {
        name: String,
        if_not_exists: bool,
        owner: Option<String>,
    },
    CreateSequence {
        name: ObjectName,
        if_not_exists: bool,
        sql_type: Option<DataType>,
        options: Vec<SequenceOptions>,
    },
    CreateFunction(CreateFunction),
    Alter {
        kind: ObjectKind,
        name: ObjectName,
        if_exists: bool,
        change: Alteration,
    },
    /// With no kind, the name is a column's.
    Comment {
        kind: Option<ObjectKind>,
        name: ObjectName,
        text: String,
    },
    Drop {
        kind: ObjectKind,
        names: Vec<ObjectName>,
        if_exists: bool,
        cascade: bool,
    },
    Role {
        name: String,
        is_new: bool,
        options: Vec<RoleOption>,
    },
    Grant(Granting),
}

pub(crate) enum Alteration {
    Rename(String),
    SetSchema(String),
    SetOwner(String),
}

pub(crate) struct CreateFunction {
    pub name: ObjectName,
    pub or_replace: bool,
    /// A parameter may have no name.
    pub parameters: Vec<(String, DataType)>,
    /// `None` if it returns a table, which has `columns`.
    pub result: Option<DataType>,
    pub columns: Vec<(String, DataType)>,
    pub is_strict: bool,
    pub body: String,
}

const KINDS: [(&str, ObjectKind); 11] = [
    ("table", ObjectKind::Table),
    ("view", ObjectKind::View),
    ("materialized view", ObjectKind::MaterializedView),
    ("index", ObjectKind::Index),
    ("sequence", ObjectKind::Sequence),
    ("function", ObjectKind::Function),
    ("schema", ObjectKind::Schema),
    ("source", ObjectKind::Source),
    ("sink", ObjectKind::Sink),
    ("role", ObjectKind::Role),
    ("user", ObjectKind::Role),
];

/// `rest` gives the statement's text from the parser's place on. `None` is another statement.
pub(super) fn parse(parser: &mut Parser, rest: &dyn Fn(&Parser) -> String) -> Parsed<Option<Kind>> {
    let ddl = if parser.words("create schema") {
        let (if_not_exists, is_unnamed) =
            (parser.words("if not exists"), parser.words("authorization"));
        let name = parser.name()?;
        let owner = if parser.words("authorization") {
            Some(parser.name()?)
        } else {
            is_unnamed.then(|| name.clone())
        };
        Ddl::CreateSchema { name, if_not_exists, owner }
    } else if parser.words("create sequence") {
        let (if_not_exists, name) =
            (parser.words("if not exists"), parser.parse_object_name(false)?);
        let sql_type = parser.words("as").then(|| parser.parse_data_type()).transpose()?;
        Ddl::CreateSequence { name, if_not_exists, sql_type, options: sequence_options(parser)? }
    } else if let Some(or_replace) =
        parser.one_of(&[("create function", false), ("create or replace function", true)])
    {
        return function(parser, or_replace, rest).map(Some);
    } else if parser.words("comment on") {
        let kind = parser.one_of(&KINDS);
        if kind.is_none() && !parser.words("column") {
            return Ok(Some(Kind::Refused(format!("COMMENT ON {}", parser.peek_token()))));
        }
        let name = object_name(parser, kind)?;
        parser.expect_words("is")?;
        Ddl::Comment {
            kind,
            name,
            text: if parser.words("null") { String::new() } else { string(parser)? },
        }
    } else if parser.words("drop") {
        let Some(kind) = parser.one_of(&KINDS) else {
            return Ok(Some(Kind::Refused(format!("DROP {}", parser.peek_token()))));
        };
        _ = kind == ObjectKind::Index && parser.words("concurrently");
        let if_exists = parser.words("if exists");
        let names = parser.parse_comma_separated(|parser| object_name(parser, Some(kind)))?;
        Ddl::Drop {
            kind,
            names,
            if_exists,
            cascade: !parser.words("restrict") && parser.words("cascade"),
        }
    } else if parser.words("alter")
        && let Some(kind) = parser.one_of(&KINDS)
    {
        let (if_exists, _, name) =
            (parser.words("if exists"), parser.words("only"), object_name(parser, Some(kind))?);
        let changes = [
            ("rename to", Alteration::Rename as fn(_) -> _),
            ("set schema", Alteration::SetSchema),
            ("owner to", Alteration::SetOwner),
        ];
        let Some(change) = parser.one_of(&changes) else { return Ok(None) };
        Ddl::Alter { kind, name, if_exists, change: change(parser.name()?) }
    } else {
        return Ok(None);
    };
    Ok(Some(Kind::Ddl(Box::new(ddl))))
}

/// The statements that ask for what is always so.
pub(super) fn parse_maintenance(parser: &mut Parser) -> Parsed<Option<Kind>> {
    let names = |parser: &mut Parser| match parser.peek_token().token {
        Token::EOF => Ok(Vec::new()),
        _ => parser.parse_comma_separated(|parser| parser.parse_object_name(false)),
    };
    Ok(Some(if parser.words("flush") {
        Kind::Flush { tag: "FLUSH", names: Vec::new() }
    } else if parser.words("refresh materialized view") {
        parser.words("concurrently");
        Kind::Flush {
            tag: "REFRESH MATERIALIZED VIEW",
            names: vec![parser.parse_object_name(false)?],
        }
    } else if let Some(tag) =
        parser.one_of(&[("vacuum", "VACUUM"), ("analyze", "ANALYZE"), ("analyse", "ANALYZE")])
    {
        list(parser, Words::name)?;
        while ["full", "freeze", "verbose", "analyze"].iter().any(|option| parser.words(option)) {}
        Kind::Nothing { tag, names: names(parser)? }
    } else if parser.words("lock") {
        parser.words("table");
        let names = names(parser)?;
        // A snapshot gives all that this lock does.
        if !parser.words("in access share mode") {
            return Ok(Some(Kind::Refused("LOCK in any mode but ACCESS SHARE".into())));
        }
        parser.words("nowait");
        Kind::Nothing { tag: "LOCK TABLE", names }
    } else {
        return Ok(None);
    }))
}

/// No two functions share a name, so the types of one's parameters add nothing.
fn object_name(parser: &mut Parser, kind: Option<ObjectKind>) -> Parsed<ObjectName> {
    let name = parser.parse_object_name(false)?;
    if kind == Some(ObjectKind::Function) {
        list(parser, parameter)?;
    }
    Ok(name)
}

pub(super) fn string(parser: &mut Parser) -> Parsed<String> {
    let token = parser.peek_token();
    parser.parse_value()?.into_string().map_or_else(|| parser.expected("a string", token), Ok)
}

/// In any order, which the parser's own way does not allow.
fn sequence_options(parser: &mut Parser) -> Parsed<Vec<SequenceOptions>> {
    let mut options = Vec::new();
    while parser.peek_token().token != Token::EOF {
        options.push(match () {
            () if parser.words("increment by") || parser.words("increment") => {
                SequenceOptions::IncrementBy(parser.parse_number()?, true)
            }
            () if parser.words("start with") || parser.words("start") => {
                SequenceOptions::StartWith(parser.parse_number()?, true)
            }
            () if parser.words("minvalue") => {
                SequenceOptions::MinValue(Some(parser.parse_number()?))
            }
            () if parser.words("maxvalue") => {
                SequenceOptions::MaxValue(Some(parser.parse_number()?))
            }
            () if parser.words("cache") => SequenceOptions::Cache(parser.parse_number()?),
            () if parser.words("cycle") => SequenceOptions::Cycle(false),
            () if ["no minvalue", "no maxvalue", "no cycle"]
                .iter()
                .any(|default| parser.words(default)) =>
            {
                continue;
            }
            () => return parser.expected("an option of a sequence", parser.peek_token()),
        });
    }
    Ok(options)
}

fn parameter(parser: &mut Parser) -> Parsed<(String, DataType)> {
    parser.words("in");
    let alone =
        parser.maybe_parse(|parser| match (parser.parse_data_type()?, parser.peek_token()) {
            (data_type, next) if matches!(next.token, Token::Comma | Token::RParen) => {
                Ok(data_type)
            }
            (_, next) => parser.expected("a comma", next),
        })?;
    alone.map_or_else(
        || Ok((parser.name()?, parser.parse_data_type()?)),
        |data_type| Ok((String::new(), data_type)),
    )
}

fn function(
    parser: &mut Parser,
    or_replace: bool,
    rest: &dyn Fn(&Parser) -> String,
) -> Parsed<Kind> {
    let (name, parameters) = (parser.parse_object_name(false)?, list(parser, parameter)?);
    parser.expect_words("returns")?;
    let (result, columns) = match () {
        () if parser.words("table") => (None, list(parser, parameter)?),
        () if parser.words("setof") => {
            return Ok(Kind::Refused("RETURNS SETOF (write RETURNS TABLE)".into()));
        }
        () => (Some(parser.parse_data_type()?), Vec::new()),
    };
    let mut function = CreateFunction {
        name,
        or_replace,
        parameters,
        result,
        columns,
        is_strict: false,
        body: String::new(),
    };
    // These only promise things to a planner, and the body takes the place of each call.
    let hints = [
        "immutable",
        "stable",
        "volatile",
        "parallel safe",
        "called on null input",
        "security invoker",
        "language sql",
    ];
    while parser.peek_token().token != Token::EOF {
        if parser.words("as") {
            function.body = string(parser)?.trim().trim_end_matches(';').to_owned();
        } else if parser.words("return") {
            function.body = format!("SELECT {}", rest(parser));
            parser.parse_expr()?;
        } else if parser.words("strict") || parser.words("returns null on null input") {
            function.is_strict = true;
        } else if !hints.iter().any(|hint| parser.words(hint)) {
            return Ok(Kind::Refused(format!(
                "{} {} in a function",
                parser.next_token(),
                parser.next_token()
            )));
        }
    }
    Ok(Kind::Ddl(Box::new(Ddl::CreateFunction(function))))
}
