//! A request with its templates rendered and its credential applied.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use noetl_connect::{Environment, Variables, guard};
use noetl_core::{Credential, Error, Result, Secret};
use reqwest::{
    Method,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
};
use serde_json::Value;
use url::Url;

use crate::options::HttpRequest;

#[derive(Clone)]
pub(crate) struct Request {
    pub method: Method,
    pub url: Url,
    /// The URL as the playbook gave it. Only its origin is sent `headers`.
    pub original_url: Url,
    /// The playbook's and the credential's.
    pub headers: HeaderMap,
    pub body: Option<Bytes>,
    /// Whether it may be sent again when it may have been carried out.
    pub repeatable: bool,
    /// What to keep out of messages, should the server echo it.
    secrets: Vec<Secret>,
}

impl Request {
    pub(crate) fn render(
        tool: &HttpRequest,
        environment: &Environment,
        variables: &Variables,
    ) -> Result<Self> {
        let scope = environment.scope(variables);
        let url = Url::parse(scope.url(&tool.url)?.trim()).map_err(|error| {
            Error::failed(format!(
                "`url` does not give a URL: {error}; values of `row` are percent-encoded, unless \
                 written with `| safe`"
            ))
        })?;
        let default = if tool.body.is_some() { "POST" } else { "GET" };
        let mut request = Self {
            method: tool.method.as_deref().unwrap_or(default).parse().map_err(Error::invalid)?,
            original_url: url.clone(),
            url,
            headers: HeaderMap::new(),
            body: None,
            repeatable: true,
            secrets: Vec::new(),
        };
        for (name, template) in &tool.params {
            let value = scope.value(template)?;
            for text in value
                .as_array()
                .map_or(std::slice::from_ref(&value), Vec::as_slice)
                .iter()
                .filter_map(text)
            {
                request.url.query_pairs_mut().append_pair(name, &text);
            }
        }
        for (name, template) in &tool.headers {
            if let Some(value) = text(&scope.value(template)?) {
                request.set_header(name, &value)?;
            }
        }
        match tool.body.as_ref().map(|body| scope.value(body)).transpose()? {
            Some(Value::String(text)) if !text.trim_start().starts_with(['{', '[']) => {
                request.body = Some(text.into());
            }
            Some(json) => request.set_json(text(&json).unwrap_or_default().into()),
            None => {}
        }
        if let Some(auth) = &tool.auth {
            let credential = environment.credential(auth)?;
            guard::check_credential(auth, &credential, request.url.host_str().unwrap_or_default())?;
            request
                .authorize(&credential)
                .map_err(|e| e.context(format!("credential `{auth}`")))?;
        }
        Ok(request)
    }

    pub(crate) fn set_json(&mut self, body: Bytes) {
        self.headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        self.body = Some(body);
    }

    pub(crate) fn set_header(&mut self, name: &str, value: &str) -> Result<()> {
        let (Ok(key), Ok(mut value)) =
            (name.parse::<HeaderName>(), HeaderValue::from_bytes(value.as_bytes()))
        else {
            return Err(Error::failed(format!(
                "header `{name}` has a character that HTTP does not allow"
            )));
        };
        value.set_sensitive(true);
        self.headers.insert(key, value);
        Ok(())
    }

    /// Sets a query parameter, in place of any of that name.
    pub(crate) fn set_param(&mut self, name: &str, value: &str) {
        let pairs = self.url.query().unwrap_or_default().split('&');
        let is_other = |pair: &&str| {
            url::form_urlencoded::parse(pair.as_bytes()).next().is_some_and(|(key, _)| key != name)
        };
        let others = pairs.filter(is_other).collect::<Vec<_>>().join("&");
        self.url.set_query(Some(&others));
        self.url.query_pairs_mut().append_pair(name, value);
    }

    fn authorize(&mut self, credential: &Credential) -> Result<()> {
        let field = |names: &[&str]| credential.field(names);
        let token = match credential {
            Credential::Text(token) => Some(token.clone()),
            Credential::Fields(_) => field(&["token", "bearer", "bearer_token", "access_token"]),
        };
        let mut headers = Vec::new();
        if let Credential::Fields(fields) = credential {
            let listed = fields.get("headers").and_then(Value::as_object).into_iter().flatten();
            headers.extend(listed.filter_map(|(name, value)| Some((name.clone(), text(value)?))));
        }
        let (header, key) =
            (field(&["header", "header_name"]), field(&["value", "api_key", "key"]));
        if let Some(key) = key.or(token.clone().filter(|_| header.is_some())) {
            headers.push((
                header.as_ref().map_or("X-API-Key", Secret::expose).into(),
                key.expose().into(),
            ));
        } else if let Some(token) = &token {
            let scheme = if token.expose().contains(' ') { "" } else { "Bearer " };
            headers.push((AUTHORIZATION.to_string(), format!("{scheme}{}", token.expose())));
        } else if let Some(user) = field(&["username", "user"]) {
            let password = field(&["password"]).unwrap_or(Secret::new(""));
            let pair = BASE64_STANDARD.encode(format!("{}:{}", user.expose(), password.expose()));
            headers.push((AUTHORIZATION.to_string(), format!("Basic {pair}")));
            self.secrets.push(password);
        }
        if headers.is_empty() {
            return Err(Error::failed(
                "it needs `token`, `username` and `password`, or `header` and `value`",
            ));
        }
        for (name, value) in headers {
            self.set_header(&name, &value)?;
            self.secrets.extend(value.rsplit(' ').next().map(Secret::new));
        }
        Ok(())
    }

    /// Whether `url` is on the server that the playbook named, at least as securely.
    pub(crate) fn is_original_server(&self, url: &Url) -> bool {
        let upgraded =
            url.scheme() == "https" && url.port().is_none() && self.original_url.port().is_none();
        url.origin() == self.original_url.origin()
            || upgraded && url.host() == self.original_url.host()
    }

    /// The method and URL, without the query and user, which may hold a key.
    pub(crate) fn label(&self) -> String {
        self.redact(format!(
            "{} {}{}",
            self.method,
            self.url.origin().ascii_serialization(),
            self.url.path()
        ))
    }

    pub(crate) fn redact(&self, text: String) -> String {
        let secrets = self.secrets.iter().map(Secret::expose).filter(|secret| secret.len() > 3);
        secrets.fold(text, |text, secret| text.replace(secret, "***"))
    }
}

/// A value as a parameter or header. Null leaves it out.
pub(crate) fn text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}
