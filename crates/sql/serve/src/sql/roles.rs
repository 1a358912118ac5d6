//! The syntax of roles and privileges.

use datafusion::sql::sqlparser::{ast::ObjectName, parser::Parser, tokenizer::Token};
use noetl_core::Secret;
use noetl_pb::ObjectKind;

use super::{
    Ddl, Kind,
    objects::string,
    words::{Parsed, Words},
};

#[derive(Clone)]
pub(crate) enum RoleOption {
    Login(bool),
    Superuser(bool),
    /// `None` takes it away.
    Password(Option<Secret>),
    MemberOf(Vec<String>),
}

pub(crate) struct Granting {
    /// False for `REVOKE`.
    pub grants: bool,
    /// In lower case. If they are `on` no object, they are roles.
    pub privileges: Vec<String>,
    pub on: Option<GrantOn>,
    pub roles: Vec<String>,
}

pub(crate) enum GrantOn {
    Objects(ObjectKind, Vec<ObjectName>),
    AllInSchemas(ObjectKind, Vec<String>),
    /// `ALTER DEFAULT PRIVILEGES`.
    NewInSchemas(Vec<String>),
    Credentials(Vec<String>),
}

fn names(parser: &mut Parser) -> Parsed<Vec<String>> {
    parser.parse_comma_separated(Words::name)
}

/// `None` is another statement.
pub(super) fn parse(parser: &mut Parser) -> Parsed<Option<Kind>> {
    let starts = [
        ("create role", (true, false)),
        ("create user", (true, true)),
        ("alter role", (false, false)),
        ("alter user", (false, false)),
    ];
    if let Some((is_new, can_log_in)) = parser.one_of(&starts) {
        return role(parser, is_new, can_log_in).map(Some);
    }
    let is_default = parser.words("alter default privileges");
    if is_default && !parser.words("in schema") {
        return Ok(Some(Kind::Refused(
            "ALTER DEFAULT PRIVILEGES with FOR, or without IN SCHEMA".into(),
        )));
    }
    let schemas = is_default.then(|| names(parser)).transpose()?;
    let Some(grants) = parser.one_of(&[("grant", true), ("revoke", false)]) else {
        return Ok(None);
    };
    let privileges = names(parser)?;
    parser.words("privileges");
    let on = match schemas {
        Some(schemas) => {
            parser.expect_words("on tables").map(|()| Some(GrantOn::NewInSchemas(schemas)))?
        }
        None if parser.words("on database") => {
            return Ok(Some(Kind::Refused(
                "a privilege on a DATABASE, which any role that can log in may use,".into(),
            )));
        }
        None => parser.words("on").then(|| target(parser)).transpose()?,
    };
    parser.expect_words(if grants { "to" } else { "from" })?;
    let roles = names(parser)?;
    if parser.words("with") {
        return Ok(Some(Kind::Refused("WITH GRANT OPTION or ADMIN OPTION".into())));
    }
    _ = parser.words("cascade") || parser.words("restrict");
    Ok(Some(Kind::Ddl(Box::new(Ddl::Grant(Granting { grants, privileges, on, roles })))))
}

fn target(parser: &mut Parser) -> Parsed<GrantOn> {
    if let Some(kind) = parser.one_of(&[
        ("all tables in schema", ObjectKind::Table),
        ("all sequences in schema", ObjectKind::Sequence),
    ]) {
        return Ok(GrantOn::AllInSchemas(kind, names(parser)?));
    }
    if parser.words("credential") {
        return names(parser).map(GrantOn::Credentials);
    }
    let kind = parser.one_of(&[
        ("schema", ObjectKind::Schema),
        ("sequence", ObjectKind::Sequence),
        ("table", ObjectKind::Table),
    ]);
    Ok(GrantOn::Objects(
        kind.unwrap_or(ObjectKind::Table),
        parser.parse_comma_separated(|parser| parser.parse_object_name(false))?,
    ))
}

fn role(parser: &mut Parser, is_new: bool, can_log_in: bool) -> Parsed<Kind> {
    let (name, _) = (parser.name()?, parser.words("with"));
    let mut options = Vec::from_iter(can_log_in.then_some(RoleOption::Login(true)));
    let switches = [
        ("login", RoleOption::Login(true)),
        ("nologin", RoleOption::Login(false)),
        ("superuser", RoleOption::Superuser(true)),
        ("nosuperuser", RoleOption::Superuser(false)),
        ("password null", RoleOption::Password(None)),
    ];
    while parser.peek_token().token != Token::EOF {
        if let Some(option) = parser.one_of(&switches) {
            options.push(option);
        } else if parser.words("password") || parser.words("encrypted password") {
            // The parser's own error would quote what it found.
            let Ok(password) = string(parser) else {
                return Ok(Kind::Refused("a PASSWORD that is not in single quotes".into()));
            };
            options.push(RoleOption::Password(Some(Secret::new(password))));
        } else if parser.words("in role") {
            options.push(RoleOption::MemberOf(names(parser)?));
        } else if !["inherit", "nocreatedb", "nocreaterole", "noreplication", "nobypassrls"]
            .iter()
            .any(|always| parser.words(always))
        {
            return Ok(Kind::Refused(
                "an option of a role other than LOGIN, SUPERUSER, PASSWORD and IN ROLE".into(),
            ));
        }
    }
    Ok(Kind::Ddl(Box::new(Ddl::Role { name, is_new, options })))
}
