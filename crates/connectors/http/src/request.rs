//! A request with its templates rendered and its credential applied.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use noetl_connect::{Environment, Variables, guard};
use noetl_core::{Credential, Error, Result, Secret};
use noetl_options::Path;
use reqwest::{
    Method,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
};
use serde_json::Value;
use url::{Url, form_urlencoded};

use crate::{
    oauth::{Grant, PLACEHOLDER},
    options::HttpRequest,
};

pub(crate) const IDEMPOTENCY_KEY: &str = "idempotency-key";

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
    /// It follows no redirect, which could lead anywhere.
    pub has_secret_body: bool,
    /// What to keep out of messages, should the server echo it.
    pub secrets: Vec<Secret>,
    /// The name of its credential, if it has one.
    pub credential: String,
    /// If each attempt needs an access token.
    pub grant: Option<Arc<Grant>>,
}

impl Request {
    fn new(method: Method, url: Url) -> Self {
        Self {
            method,
            original_url: url.clone(),
            url,
            headers: HeaderMap::new(),
            body: None,
            repeatable: true,
            has_secret_body: false,
            secrets: Vec::new(),
            credential: String::new(),
            grant: None,
        }
    }

    pub(crate) fn secret_post(url: Url) -> Self {
        Self { has_secret_body: true, ..Self::new(Method::POST, url) }
    }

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
        let method = tool.method.as_deref().unwrap_or(default).parse().map_err(Error::invalid)?;
        let mut request = Self::new(method, url);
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
            request.credential = environment.workload_scope().text(auth)?;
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
        self.url.set_query(Some(&with_pair(self.url.query().unwrap_or_default(), name, value)));
    }

    /// Sets a value in a JSON body, or in a form.
    pub(crate) fn set_in_body(&mut self, path: &Path, value: Value) -> Result<()> {
        let body = self.body.as_deref().unwrap_or_default();
        let content_type = self.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
        if content_type.is_some_and(|own| own.starts_with(b"application/x-www-form-urlencoded")) {
            let form = with_pair(
                &String::from_utf8_lossy(body),
                &path.to_string(),
                &text(&value).unwrap_or_default(),
            );
            self.body = Some(form.into());
            return Ok(());
        }
        let no_place = || Error::failed(format!("the body is not JSON with a place for `{path}`"));
        let mut json = if body.is_empty() {
            Value::Null
        } else {
            serde_json::from_slice(body).map_err(|_| no_place())?
        };
        let place = match path.steps() {
            Some(steps) => steps.into_iter().try_fold(&mut json, |parent, step| match parent {
                Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
                Value::Null | Value::Object(_) => Some(&mut parent[step]),
                _ => None,
            }),
            None => {
                let found =
                    path.query()?.query_located(&json).exactly_one().map_err(|_| no_place())?;
                let pointer = found.location().to_json_pointer();
                json.pointer_mut(&pointer)
            }
        };
        *place.ok_or_else(no_place)? = value;
        self.set_json(json.to_string().into());
        Ok(())
    }

    pub(crate) fn with_token(&self, token: &Secret) -> Result<Self> {
        let mut signed = self.clone();
        signed.set_header(AUTHORIZATION.as_str(), &format!("Bearer {}", token.expose()))?;
        signed.url.set_query(
            self.url.query().map(|query| query.replace(PLACEHOLDER, token.expose())).as_deref(),
        );
        signed.secrets.push(token.clone());
        Ok(signed)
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
            let grant = fields.get("oauth2").map(|own| Grant::read(&self.credential, own));
            self.grant = grant.transpose()?.map(Arc::new);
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
        if self.grant.is_some()
            && headers.iter().any(|own| own.0.eq_ignore_ascii_case(AUTHORIZATION.as_str()))
        {
            return Err(Error::failed("it has `oauth2`, and another way to sign in"));
        }
        if headers.is_empty() && self.grant.is_none() {
            return Err(Error::failed(
                "it needs `token`, `username` and `password`, `header` and `value`, or `oauth2`",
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

/// The other pairs of a query or a form stay as they are written.
fn with_pair(pairs: &str, name: &str, value: &str) -> String {
    let is_other = |pair: &&str| {
        form_urlencoded::parse(pair.as_bytes()).next().is_some_and(|(key, _)| key != name)
    };
    let others = pairs.split('&').filter(is_other).collect::<Vec<_>>().join("&");
    form_urlencoded::Serializer::for_suffix(others, 0).append_pair(name, value).finish()
}

/// A value as a parameter or header. Null leaves it out.
pub(crate) fn text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}
